// The checks that need no arithmetic: coverage and init.

#include <set>

#include "harness/judge/checks.hpp"

namespace isograd::judge {
namespace {

void require_tensors(const Subject& subject, const trace::PieceReader& pieces, int step) {
  const at::ScalarType master = subject.c.workload.precision == Precision::Fp64 ? at::kDouble : at::kFloat;
  std::set<std::string> wanted;
  for (const ParameterSpec& spec : subject.model.parameters) {
    for (const char* kind : {trace::parameter_kind, trace::gradient_kind}) {
      if (kind == trace::gradient_kind && (step == subject.c.steps || !subject.c.workload.trains(spec))) continue;
      pieces.require_whole(*wanted.insert(piece_key(kind, spec.name)).first, spec.shape, master);
    }
  }
  for (const auto& [key, entry] : pieces.entries()) {
    if (!wanted.contains(key)) throw trace::Damaged(cat(quote(key), " is not a tensor of this case"));
  }
  for (const trace::Manifest& manifest : pieces.manifests()) {
    if (manifest.step != step)
      throw trace::Damaged(cat("rank ", manifest.rank, "'s manifest is of step ", manifest.step));
    for (const Range& rows : manifest.rows) {
      if (rows.begin < 0 || rows.begin >= rows.end || rows.end > subject.c.workload.batch) {
        throw trace::Damaged(cat("rank ", manifest.rank, " lists rows that are not in the batch"));
      }
    }
  }
}

/// Other copies would still tile a tensor of which one copy went missing, so each rank's holdings must not change.
class Holdings {
 public:
  void compare(const trace::PieceReader& pieces) {
    for (const trace::Manifest& manifest : pieces.manifests()) {
      std::map<std::string, int> counts;
      for (const trace::Piece& piece : manifest.pieces) ++counts[piece.kind];
      for (const char* kind : {trace::parameter_kind, trace::gradient_kind}) {
        const auto has_kind = [&](const auto& entry) { return entry.first.starts_with(kind); };
        if (std::ranges::none_of(pieces.entries(), has_kind)) continue;
        const int earlier = counts_.try_emplace({manifest.rank, kind}, counts[kind]).first->second;
        if (earlier == counts[kind]) continue;
        throw trace::Damaged(
            cat("rank ", manifest.rank, " has ", counts[kind], ' ', kind, " pieces, but had ", earlier, " before"));
      }
    }
  }

 private:
  std::map<std::pair<int, std::string>, int> counts_;
};

}  // namespace

bool check_coverage(const Subject& subject, Ledger& ledger) {
  std::optional<int> step;
  try {
    Holdings holdings;
    for (int i = 0; i <= subject.c.steps; ++i) {
      step = i;
      const trace::PieceReader pieces = subject.read(i);
      require_tensors(subject, pieces, i);
      if (i == subject.c.resume_step) holdings = {};
      holdings.compare(pieces);
    }
    step.reset();
    subject.timed_steps();
  } catch (const trace::Damaged& error) {
    return ledger.reject("coverage", {.code = "incomplete-trace",
                                      .message = cat(step ? cat("at step ", *step, ", ") : "", error.what(), '.'),
                                      .step = step});
  }
  return ledger.score("coverage", 0);
}

bool check_init(const Subject& subject, const trace::PieceReader& pieces, Rerun& rerun, Ledger& ledger) {
  const Tensors expected = rerun.initial_parameters();
  std::vector<std::string> wrong;
  std::set<int> holders;
  for (const std::string& name : subject.names(trace::parameter_kind)) {
    const std::string key = piece_key(trace::parameter_kind, name);
    const at::Tensor differs = pieces.assemble(key).ne(expected.at(name));
    if (!differs.any().item<bool>()) continue;
    wrong.push_back(name);
    for (const int rank : ranks_holding(pieces, key, differs)) holders.insert(rank);
  }
  if (wrong.empty()) return ledger.score("init", 0);
  const std::vector<int> ranks(holders.begin(), holders.end());
  return ledger.reject(
      "init", {"init-mismatch",
               cat(wrong.size(), " of ", expected.size(), " parameters do not start from the reference's values (",
                   some_of(wrong), "), on ", numbered("rank", ranks), ". Check the seed, and each piece's position."),
               ranks, wrong, 0});
}

}  // namespace isograd::judge
