#include "harness/judge/checks/replicas.hpp"

#include <set>

#include "harness/support/slices.hpp"

namespace isograd::judge {
namespace {

struct Disagreement {
  Strings tensors;
  std::set<int> ranks;
  std::set<int> outvoted;  ///< Ranks whose copy differs from a majority's.
  std::set<Axis> axes;
};

bool compare_holders(const trace::PieceReader& pieces, const std::string& key, const trace::Part& part,
                     const std::optional<Mesh>& mesh, Disagreement& found) {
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
    if (!mesh) continue;
    for (const Axis axis : mesh->axes()) {
      const auto neighbour = digests.find(mesh->moved(rank, axis, 0));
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
  // First parameters that are digests are each held to the reference's.
  const auto has_values = [](const trace::Part& part) {
    return std::ranges::any_of(part.holders, [](const trace::Part::Holder& holder) { return !holder.crc32; });
  };
  if (!std::ranges::all_of(entry.parts, has_values)) return true;
  bool agree = true;
  for (const Range& span : slices_of({0, elements(entry.shape)})) {
    const at::Tensor all = pieces.read(key, span);
    for (const trace::Part& part : entry.parts) {
      const trace::Region inside = trace::clip(part.region, entry.shape, span);
      if (trace::digest(trace::extract(all, inside, entry.shape, span.begin)) ==
          trace::digest(pieces.values(key, part, inside)))
        continue;
      agree = false;
      add_holders(found.ranks, part);
    }
  }
  return agree;
}

std::string likely_cause(const Disagreement& found, const std::string& kind, size_t total) {
  if (found.outvoted.size() == 1) {
    return fmt::format("Rank {} alone disagrees with the others, so suspect its device or its link.",
                       *found.outvoted.begin());
  }
  if (kind == trace::parameter_kind) return "They started from different values, or were updated differently.";
  const AxisSpec* only = found.axes.size() == 1 ? &spec_of(*found.axes.begin()) : nullptr;
  if (only != nullptr && only->splits == Splits::Layers)
    return "The stages that share a tied weight probably never sum its gradient.";
  const auto is_router = [](const std::string& name) { return name.ends_with("router.weight"); };
  if (only != nullptr && only->splits == Splits::Features && std::ranges::all_of(found.tensors, is_router))
    return fmt::format(
        "Each {0} rank has some features of the experts, so its gradient of a router is partial, and needs a sum over "
        "{0}.",
        only->name);
  if (only != nullptr && only->splits == Splits::Features)
    return fmt::format(
        "Tensor parallelism does not split these, so with a split sequence their gradients need a sum over {}.",
        only->name);
  if (found.tensors.size() == total) return "The gradients were probably never reduced between these ranks.";
  return "The other gradients agree, so a reduction either missed these or was corrupted.";
}

/// How far apart a part's copies are, if they differ only among ranks that read the same rows. Else infinity.
double redundant_distance(const trace::PieceReader& pieces, const std::string& key, const trace::Part& part,
                          const std::vector<int>& readers) {
  std::map<int, std::set<uint32_t>> by_rows;
  std::map<uint32_t, const trace::Part::Holder*> writers;
  for (const trace::Part::Holder& holder : part.holders) {
    const uint32_t digest = pieces.digest_of(key, holder);
    by_rows[readers.at(holder.rank)].insert(digest);
    if (!holder.crc32) writers[digest] = &holder;
  }
  double distance = 0;
  for (const auto& [rows, digests] : by_rows) {
    if (digests != by_rows.begin()->second) return INFINITY;
    for (const uint32_t digest : digests) {
      if (!writers.contains(digest)) return INFINITY;
      if (digest == writers.begin()->first) continue;
      const double own = l2(pieces.values(key, *writers[digest]) - pieces.values(key, *writers.begin()->second));
      distance = std::isnan(own) ? INFINITY : std::max(distance, own);
    }
  }
  return distance;
}

}  // namespace

bool Replicas::check_first_parameters(const Evidence& evidence, Ledger& ledger) {
  const auto none = [](const std::string&) { return 0.0; };
  return check(evidence.pieces, trace::parameter_kind, evidence.parameters, evidence.copies, none, evidence.step,
               ledger);
}

bool Replicas::check_gradients(const Evidence& evidence, const GradientTolerances& tolerances, Ledger& ledger) {
  // One yardstick, since these copies share all but the last roundings.
  const auto slack = [&](const std::string& name) { return tolerances.tensors.at(name).l2 / k; };
  return check(evidence.pieces, evidence.kind, evidence.names, evidence.copies, slack, evidence.step, ledger);
}

bool Replicas::check_updated_parameters(StepReference& reference, Ledger& ledger) {
  const Evidence& evidence = reference.evidence();
  const auto slack = [&](const std::string& name) {
    if (!drifting_) return 0.0;
    double moved = 0;
    for (const Range& span : slices_of({0, elements(evidence.shape(name))}))
      moved =
          std::hypot(moved, l2(reference.after().read(parameter_key(name), span) - reference.parameter(name, span)));
    return drift_tolerance(travelled_[name] += moved);
  };
  return check(reference.after(), trace::parameter_kind, evidence.parameters, evidence.copies_after, slack,
               evidence.step + 1, ledger);
}

bool Replicas::check(const trace::PieceReader& pieces, const char* kind, const Names& names, const Copies& ranks,
                     const Slack& slack, int step, Ledger& ledger) {
  Disagreement found;
  for (const std::string& name : names) {
    const std::string key = piece_key(kind, name);
    if (!pieces.entries().contains(key)) continue;
    const double allowed = ranks.readers.empty() ? 0 : slack(name);
    bool agree = compare_overlaps(pieces, key, found);
    for (const trace::Part& part : pieces.entries().at(key).parts) {
      const double distance =
          allowed > 0 && part.holders.size() > 1 ? redundant_distance(pieces, key, part, ranks.readers) : INFINITY;
      if (!(distance <= allowed)) {
        agree = compare_holders(pieces, key, part, ranks.mesh, found) && agree;
      } else if (distance > 0) {
        drifting_ = true;
        ledger.score("replicas", distance / allowed, step, name);
        ledger.note("replicas", "ranks that read the same rows compute some gradients each, and differ by rounding");
      }
    }
    if (!agree) found.tensors.push_back(name);
  }
  if (found.tensors.empty()) return ledger.score("replicas", 0);
  Strings axes;
  for (const Axis axis : found.axes) axes.emplace_back(spec_of(axis).name);
  const std::vector<int> among(found.ranks.begin(), found.ranks.end());
  const std::string message = fmt::format(
      "copies of {} of {} differ at step {} ({}), among {}{}. {}", found.tensors.size(),
      count_of(std::ssize(names), kind), step, some_of(found.tensors), numbered("rank", among),
      axes.empty() ? "" : fmt::format(", along the {}{}", join(axes, " and "), axes.size() == 1 ? " axis" : " axes"),
      likely_cause(found, kind, names.size()));
  return ledger.reject(
      "replicas", {Code::ReplicasDiffer, message,
                   found.outvoted.size() == 1 ? std::vector{*found.outvoted.begin()} : among, found.tensors, step});
}

}  // namespace isograd::judge
