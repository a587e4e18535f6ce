// The checks that need no arithmetic: coverage, replicas and init.

#include <set>

#include "harness/judge/checks.hpp"
#include "harness/plan/mesh.hpp"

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

struct Disagreement {
  std::vector<std::string> tensors;
  std::set<int> ranks;
  std::set<int> outvoted;  ///< Ranks whose copy differs from a majority's.
  std::set<Axis> axes;
};

bool compare_holders(const trace::PieceReader& pieces, const std::string& key, const trace::Part& part,
                     const Mesh& mesh, Disagreement& found) {
  if (part.holders.size() == 1) return true;
  std::map<int, uint32_t> digests;
  std::map<uint32_t, size_t> votes;
  for (const trace::Part::Holder& holder : part.holders) ++votes[digests[holder.rank] = pieces.digest_of(key, holder)];
  if (votes.size() == 1) return true;
  const bool has_majority =
      std::ranges::any_of(votes, [&](const auto& vote) { return 2 * vote.second > digests.size(); });
  for (const auto& [rank, digest] : digests) {
    found.ranks.insert(rank);
    if (!has_majority || 2 * votes[digest] <= digests.size()) found.outvoted.insert(rank);
    for (const Axis axis : all_axes) {
      const auto neighbour = digests.find(mesh.moved(rank, axis, 0));
      if (neighbour != digests.end() && neighbour->second != digest) found.axes.insert(axis);
    }
  }
  return false;
}

/// Parts can overlap without being the same region, as when two stages shard a tied weight differently.
bool compare_overlaps(const trace::PieceReader& pieces, const std::string& key, Disagreement& found) {
  const trace::PieceReader::Entry& entry = pieces.entries().at(key);
  int64_t held = 0;
  for (const trace::Part& part : entry.parts) held += part.region.range.size();
  if (held == elements(entry.shape)) return true;
  const at::Tensor whole = pieces.assemble(key);
  bool agree = true;
  for (const trace::Part& part : entry.parts) {
    if (trace::digest(trace::extract(whole, part.region)) == trace::digest(pieces.values(key, part))) continue;
    agree = false;
    for (const trace::Part::Holder& holder : part.holders) found.ranks.insert(holder.rank);
  }
  return agree;
}

std::string likely_cause(const Disagreement& found, const std::string& kind, size_t total) {
  if (found.outvoted.size() == 1) {
    return cat("Rank ", *found.outvoted.begin(),
               " alone disagrees with the others, so suspect its device or its link.");
  }
  if (kind == trace::parameter_kind) return "They started from different values, or were updated differently.";
  if (found.axes == std::set{Axis::Pp}) return "The stages that share a tied weight probably never sum its gradient.";
  if (found.axes == std::set{Axis::Tp}) {
    return "Tensor parallelism does not split these, so with a split sequence their gradients need a sum over tp.";
  }
  if (found.tensors.size() == total) return "The gradients were probably never reduced between these ranks.";
  return "The other gradients agree, so a reduction either missed these or was corrupted.";
}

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

bool check_replicas(const Subject& subject, const trace::PieceReader& pieces, const char* kind, int step,
                    Ledger& ledger) {
  const Mesh mesh(subject.c.layout_at(step));
  const std::vector<std::string> names = subject.names(kind);
  Disagreement found;
  for (const std::string& name : names) {
    const std::string key = piece_key(kind, name);
    bool agree = compare_overlaps(pieces, key, found);
    for (const trace::Part& part : pieces.entries().at(key).parts)
      agree = compare_holders(pieces, key, part, mesh, found) && agree;
    if (!agree) found.tensors.push_back(name);
  }
  if (found.tensors.empty()) return ledger.score("replicas", 0);

  std::vector<std::string> axes;
  for (const Axis axis : found.axes) axes.emplace_back(axis_name(axis));
  const std::vector<int> ranks(found.ranks.begin(), found.ranks.end());
  const std::string message =
      cat("copies of ", found.tensors.size(), " of ", count_of(std::ssize(names), kind), " differ at step ", step, " (",
          some_of(found.tensors), "), among ", numbered("rank", ranks),
          axes.empty() ? "" : cat(", along the ", join(axes, " and "), axes.size() == 1 ? " axis" : " axes"), ". ",
          likely_cause(found, kind, names.size()));
  return ledger.reject(
      "replicas", {"replicas-differ", message,
                   found.outvoted.size() == 1 ? std::vector{*found.outvoted.begin()} : ranks, found.tensors, step});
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
