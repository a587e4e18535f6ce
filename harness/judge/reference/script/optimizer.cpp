// A script's clipping and update.

#include "harness/judge/reference/script/checks.hpp"

namespace isograd::judge::script {
namespace {

double eps_of(const RunStep& run, const char* kind, const std::string& name) {
  const std::string key = piece_key(kind, name);
  if (!run.pieces.entries().contains(key)) return fp64_eps;
  const at::ScalarType dtype = run.pieces.dtype(key);
  if (dtype == at::kDouble || dtype == at::kFloat) return dtype == at::kDouble ? fp64_eps : fp32_eps;
  return dtype == at::kHalf ? fp16_eps : bf16_eps;
}

/// The norm by which a rank would have had to clip, for its gradients to shrink as they did.
double implied_norm(const Step& step, const std::string& name, double right) {
  const at::Tensor gradient = step.parallel.tensor(trace::gradient_kind, name);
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
        differences.push_back(fmt::format("{} is {} in the parallel run and {} in one process", item.key(),
                                          dump(item.value()), dump(right)));
    }
  }
  return printable(join(differences, "; "));
}

}  // namespace

std::optional<ClipRule> clip_rule(const Step& step, const Evidence& evidence) {
  const Names clipped = step.plain.names(applied_kind);
  if (clipped.empty()) return std::nullopt;
  const double eps = eps_of(step.parallel, trace::gradient_kind, clipped.front());
  const std::optional<trace::Clipping>& right = step.plain.pieces.manifests().front().clipping;
  // Both runs have PyTorch's error in their norms.
  return ClipRule{
      right ? std::optional(right->norm) : std::nullopt,
      norm_tolerance(eps) + 2 * norm_allowance(evidence, eps < fp32_eps ? Precision::Fp64 : Precision::Fp32)};
}

std::map<int, double> misclipped(const Step& step, double norm, double tolerance, Ledger& ledger) {
  std::map<int, double> wrong;
  for (const std::string& name : step.plain.names(applied_kind)) {
    const at::Tensor expected = step.plain.tensor(applied_kind, name);
    const at::Tensor error = step.parallel.tensor(applied_kind, name) - expected;
    if (ledger.score("grad_norm", share(l2(error), tolerance * l2(expected)), step.index, name)) continue;
    std::set<int> ranks;
    add_holders(ranks, step.parallel.pieces, parameter_key(name), error.ne(0));
    for (const int rank : ranks) wrong.try_emplace(rank, implied_norm(step, name, norm));
  }
  return wrong;
}

std::optional<Finding> find_hidden_scale(const Step& step) {
  const std::optional<double> theirs = step.parallel.records.front().factor_by_hand;
  const std::optional<double> own = step.plain.records.front().factor_by_hand;
  if (!theirs || !own) return std::nullopt;
  const double ratio = *own / *theirs;
  const std::optional<std::string> degree = step.partitioning().degree_named(std::max(ratio, 1 / ratio));
  if (!degree) return std::nullopt;
  return finding_of({Code::GradientScale, step.index},
                    "before the script clips them by hand, the gradients are {} times one process's at step {}, which "
                    "clipping hides. {} is {}, so they were probably {}.",
                    fixed(ratio, 3), step.index, fixed(std::max(ratio, 1 / ratio), 0), *degree,
                    ratio > 1 ? "summed over it, not averaged" : "divided by it once too often");
}

UpdateError update_error(const Step& step, const RunStep& next, const std::string& name) {
  const at::Tensor before = step.parallel.tensor(trace::parameter_kind, name);
  const at::Tensor right = step.plain.tensor(update_kind, name);
  const at::Tensor errors = (next.tensor(trace::parameter_kind, name) - before - right).abs_();
  std::vector<at::Tensor> nudged;
  for (const RunStep& run : step.nudged) nudged.push_back(run.tensor(update_kind, name));
  const at::Tensor used =
      update_shares(errors, before, right, nudged, eps_of(step.parallel, trace::parameter_kind, name));
  UpdateError error{used.max().item<double>()};
  add_holders(error.ranks, next.pieces, parameter_key(name), used.le(1).logical_not().expand_as(errors));
  return error;
}

std::string cause_of_update(const Step& step, const RunStep& next, const std::string& name) {
  if (const std::string settings = differing_settings(step, name); !settings.empty())
    return fmt::format("For {}, {}.", printable(name), settings);
  const double moved = l2(next.tensor(trace::parameter_kind, name) - step.parallel.tensor(trace::parameter_kind, name));
  if (moved == 0) return fmt::format("{} does not change at all.", printable(name));
  return fmt::format(
      "The optimizer's settings are the same, and {} moves {} times as far, so suspect its state, or what changes "
      "parameters after the step.",
      printable(name), significant(share(moved, l2(step.plain.tensor(update_kind, name)))));
}

}  // namespace isograd::judge::script
