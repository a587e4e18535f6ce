// Clipping and the update. The one-process run did each with the parallel run's own gradients, so each is judged alone.

#include <set>

#include "harness/judge/script/checks.hpp"

namespace isograd::judge::script {
namespace {

double eps_of(const RunStep& run, const char* kind, const std::string& name) {
  const std::string key = piece_key(kind, name);
  if (!run.pieces.entries().contains(key)) return fp64_eps;
  const at::ScalarType dtype = run.pieces.dtype(key);
  if (dtype == at::kDouble || dtype == at::kFloat) return dtype == at::kDouble ? fp64_eps : fp32_eps;
  return dtype == at::kHalf ? 0x1p-10 : bf16_eps;
}

std::string cause_of_norm(const Step& step, const Tensors& gradients, int rank, double used, double right) {
  const auto fits = [&](double norm) { return std::abs(norm / used - 1) < 1e-3; };
  double own_stage = 0;
  double own_pieces = 0;
  const Spread spread = step.spread();
  for (const auto& [name, gradient] : gradients) {
    if (spread.part_of.at(name) == step.stages[rank]) own_stage = std::hypot(own_stage, l2(gradient));
  }
  for (const trace::Piece& piece : step.parallel.pieces.manifests()[rank].pieces) {
    if (piece.kind == trace::gradient_kind)
      own_pieces = std::hypot(own_pieces, l2(trace::extract(gradients.at(piece.name), piece.region)));
  }
  if (spread.parts > 1 && (fits(own_stage) || fits(own_pieces)))
    return "That is the norm of its own stage's gradients, so the norm is never summed over the stages, and each clips "
           "differently.";
  if (fits(own_pieces)) return "That is the norm of its own pieces, so the norm is never reduced.";
  const double ratio = used * used / (right * right);
  if (const auto degree = spread.degree_named(ratio))
    return cat("Its square is ", fixed(ratio, 0), " times too large, and ", fixed(ratio, 0), " is ", *degree,
               ", so copies probably enter the norm repeatedly.");
  return "No known pattern fits: it is not one rank's or one stage's norm, nor one that counts copies.";
}

/// The norm by which a rank would have had to clip, for its gradients to shrink as they did.
double implied_norm(const Step& step, const std::string& name, const at::Tensor& gradient, double right) {
  return right * inner_product(step.plain.tensor(applied_kind, name), gradient) /
         inner_product(step.parallel.tensor(applied_kind, name), gradient);
}

std::string differing_settings(const Step& step, const std::string& name) {
  const auto& rights = step.plain.records.front().settings;
  Names differences;
  for (const Record& record : step.parallel.records) {
    if (!record.settings.contains(name) || !rights.contains(name) || !differences.empty()) continue;
    for (const auto& item : record.settings.at(name).items()) {
      const Json right = rights.at(name).value(item.key(), Json());
      if (right != item.value())
        differences.push_back(
            cat(item.key(), " is ", dump(item.value()), " in the parallel run and ", dump(right), " in one process"));
    }
  }
  return printable(join(differences, "; "));
}

Finding explain_update(const Step& step, const Tensors& before, const RunStep& next, const Names& failing,
                       const std::set<int>& holders) {
  const std::string& first = failing.front();
  const at::Tensor moved = next.tensor(trace::parameter_kind, first) - before.at(first);
  const at::Tensor right = step.plain.tensor(update_kind, first);
  std::string cause = cat("The optimizer's settings are the same, and ", printable(first), " moves ",
                          significant(share(l2(moved), l2(right))),
                          " times as far, so suspect its state, or what changes parameters after the step.");
  if (l2(moved) == 0) cause = cat(printable(first), " does not change at all.");
  if (const std::string settings = differing_settings(step, first); !settings.empty())
    cause = cat("For ", printable(first), ", ", settings, '.');
  const std::vector<int> ranks(holders.begin(), holders.end());
  return {"update-mismatch",
          cat(failing.size(), " of ", before.size(), " parameters (", printable(some_of(failing)),
              ") are not what one process makes of the same gradients at step ", step.index, ", on ",
              numbered("rank", ranks), ". ", cause),
          ranks, failing, step.index};
}

}  // namespace

bool check_clipping(const Step& step, const Tensors& gradients, Ledger& ledger) {
  const Names clipped = step.plain.names(applied_kind);
  if (clipped.empty()) return true;
  const double eps = std::max(eps_of(step.parallel, trace::gradient_kind, clipped.front()), fp64_eps);
  // Both runs have PyTorch's error in their norms.
  const double tolerance = (eps > fp32_eps ? 4 : 16) * eps +
                           2 * norm_allowance(gradients, eps < fp32_eps ? Precision::Fp64 : Precision::Fp32);
  double norm = 0;
  for (const auto& [name, gradient] : gradients) norm = std::hypot(norm, l2(gradient));
  const std::optional<trace::Clipping>& right = step.plain.pieces.manifests().front().clipping;
  std::map<int, double> wrong;  // Each rank's norm.
  for (const trace::Manifest& manifest : step.parallel.pieces.manifests()) {
    if (!manifest.clipping || !right) continue;
    norm = right->norm;
    if (!ledger.score("grad_norm", share(std::abs(manifest.clipping->norm - norm), tolerance * norm), step.index))
      wrong[manifest.rank] = manifest.clipping->norm;
  }
  for (const std::string& name : clipped) {
    const at::Tensor expected = step.plain.tensor(applied_kind, name);
    const at::Tensor error = step.parallel.tensor(applied_kind, name) - expected;
    if (ledger.score("grad_norm", share(l2(error), tolerance * l2(expected)), step.index, name) ||
        !gradients.contains(name))
      continue;
    for (const int rank : ranks_holding(step.parallel.pieces, piece_key(trace::parameter_kind, name), error.ne(0)))
      wrong.try_emplace(rank, implied_norm(step, name, gradients.at(name), norm));
  }
  if (wrong.empty()) return true;
  std::vector<int> ranks;
  for (const auto& [rank, used] : wrong) ranks.push_back(rank);
  const auto [rank, used] = *wrong.begin();
  return ledger.reject("grad_norm", {"clip-norm",
                                     cat(numbered("rank", ranks), " clipped by the wrong norm at step ", step.index,
                                         ": the gradients' is ", significant(norm, 6), ", but rank ", rank, " used ",
                                         significant(used, 6), ". ", cause_of_norm(step, gradients, rank, used, norm)),
                                     ranks,
                                     {},
                                     step.index});
}

bool check_update(const Step& step, const Tensors& before, const RunStep& next, Ledger& ledger) {
  Names failing;
  std::set<int> holders;
  for (const std::string& name : step.parallel.names(trace::parameter_kind)) {
    const at::Tensor right = step.plain.tensor(update_kind, name);
    const at::Tensor error = (next.tensor(trace::parameter_kind, name) - before.at(name) - right).abs_();
    std::vector<at::Tensor> nudged;
    for (const RunStep& run : step.nudged) nudged.push_back(run.tensor(update_kind, name));
    const at::Tensor used =
        update_shares(error, before.at(name), right, nudged, eps_of(step.parallel, trace::parameter_kind, name));
    if (ledger.score("update", used.max().item<double>(), step.index, name)) continue;
    failing.push_back(name);
    for (const int rank : ranks_holding(next.pieces, piece_key(trace::parameter_kind, name),
                                        used.le(1).logical_not().expand_as(error).contiguous()))
      holders.insert(rank);
  }
  return failing.empty() || ledger.reject("update", explain_update(step, before, next, failing, holders));
}

}  // namespace isograd::judge::script
