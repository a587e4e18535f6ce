#include "harness/judge/reference/script/samples.hpp"

#include <set>

namespace isograd::judge::script {
namespace {

using Counts = std::map<uint64_t, int64_t>;
using Relation = Samples::Relation;

/// One view of one input, over a whole step.
struct Tally {
  Counts counts;
  int64_t total = 0;
  std::map<uint64_t, std::set<int>> ranks;
  std::set<int> feeders;
};

/// With no name, of the model's first input.
Tally tally(const RunStep& run, const std::vector<int>& readers, const std::string& name, size_t view) {
  Tally result;
  for (int rank = 0; rank < std::ssize(readers); ++rank) {
    if (readers[rank] != rank) continue;
    for (const Pass* pass : feeding_passes(run, rank)) {
      const auto input = name.empty() ? pass->inputs.begin() : std::ranges::find(pass->inputs, name, &Input::name);
      if (input == pass->inputs.end() || input->views.size() <= view) continue;
      for (const uint64_t digest : input->views[view]) {
        ++result.counts[digest];
        ++result.total;
        result.ranks[digest].insert(rank);
        result.feeders.insert(rank);
      }
    }
  }
  return result;
}

/// The whole number by which each of one's counts is the other's, or 0.
int64_t multiple(const Tally& more, const Tally& fewer) {
  if (fewer.total == 0 || more.total % fewer.total != 0) return 0;
  Counts scaled = fewer.counts;
  for (auto& [digest, count] : scaled) count *= more.total / fewer.total;
  return scaled == more.counts ? more.total / fewer.total : 0;
}

int64_t in_common(const Tally& a, const Tally& b) {
  return std::ranges::count_if(a.counts, [&](const auto& entry) { return b.counts.contains(entry.first); });
}

Relation relate(const Tally& parallel, const Tally& alone) {
  if (parallel.total == 0 || alone.total == 0) return Relation::Other;
  const auto repeated = [&](const auto& entry) {
    return entry.second.size() > 1 && parallel.counts.at(entry.first) > alone.counts.at(entry.first);
  };
  if (const int64_t times = multiple(parallel, alone); times > 0)
    return times > 1 && std::ranges::all_of(parallel.ranks, repeated) ? Relation::Repeated : Relation::Same;
  const bool within = in_common(parallel, alone) == std::ssize(parallel.counts) &&
                      (parallel.counts.size() < alone.counts.size() || parallel.total > alone.total);
  // A sampler pads its last batch with a repeat or two, which is no such mistake.
  return within && 4 * std::ranges::count_if(parallel.ranks, repeated) >= std::ssize(parallel.counts)
             ? Relation::Partial
             : Relation::Other;
}

struct Comparison {
  Relation relation;
  Tally parallel;
  Tally alone;
};

/// By the first dim, or by the second where that makes more sense of them.
Comparison compare(const RunStep& parallel, const std::vector<int>& readers, const RunStep& alone,
                   const std::string& name) {
  const auto by = [&](size_t view) {
    Comparison result{Relation::Other, tally(parallel, readers, name, view), tally(alone, {0}, name, view)};
    result.relation = relate(result.parallel, result.alone);
    return result;
  };
  Comparison first = by(0);
  if (first.relation != Relation::Other) return first;
  Comparison second = by(1);
  return second.relation != Relation::Other && second.alone.counts.size() > 1 ? second : first;
}

std::string why_other(const Comparison& samples, const Step& step) {
  const int64_t theirs = samples.parallel.total;
  const int64_t own = samples.alone.total;
  const int ranks = step.script.run.world_size;
  if (theirs != own) {
    return fmt::format(
        "the {} processes read {} at step {}, but one process reads {}, so their gradients cannot be compared. Keep "
        "the global batch equal: give the one-process run {} with --baseline-args, or divide the batch size by the "
        "world size in the script.",
        ranks, count_of(theirs, "sample"), step.index, own,
        theirs > own && own > 0 && theirs % own == 0 ? fmt::format("{} times the batch size", theirs / own)
                                                     : fmt::format("a batch of {}", theirs));
  }
  return fmt::format(
      "both runs read {} at step {}, but only {} of them are the same, so their gradients cannot be compared. Make "
      "each step's global batch independent of the number of processes: shuffle with one seed on all ranks, split each "
      "batch among them as DistributedSampler does, and switch off random augmentation.",
      count_of(own, "sample"), step.index, in_common(samples.parallel, samples.alone));
}

std::multiset<std::multiset<uint64_t>> cuts_of(const RunStep& run, const std::vector<int>& readers) {
  std::multiset<std::multiset<uint64_t>> cuts;
  for (int rank = 0; rank < std::ssize(readers); ++rank) {
    if (readers[rank] != rank) continue;
    for (const Pass* pass : feeding_passes(run, rank))
      cuts.emplace(pass->inputs.front().views.front().begin(), pass->inputs.front().views.front().end());
  }
  return cuts;
}

}  // namespace

std::vector<const Pass*> feeding_passes(const RunStep& run, int rank) {
  const auto is_fed = [](const Pass& pass) { return !pass.inputs.empty() && !pass.inputs.front().views.empty(); };
  // Where even the data needs a gradient, nothing tells it from an activation.
  const bool all_derived = std::ranges::none_of(run.records, [&](const Record& record) {
    return std::ranges::any_of(record.passes, [&](const Pass& pass) { return is_fed(pass) && !pass.derived; });
  });
  std::vector<const Pass*> passes;
  for (const Pass& pass : run.records[rank].passes) {
    if (is_fed(pass) && (all_derived || !pass.derived)) passes.push_back(&pass);
  }
  return passes;
}

Samples::Samples(const Step& step) : finding{.code = Code::NotComparable, .message = {}, .step = step.index} {
  const std::vector<const Pass*> passes = feeding_passes(step.plain, 0);
  if (passes.empty()) return;
  for (const RunStep& again : step.nudged) {
    if (passes.front()->derived || compare(again, {0}, step.plain, "").relation == Relation::Same) continue;
    relation = Relation::Unseeded;
    finding.message = fmt::format(
        "two one-process runs read different samples at step {}, so the data is not seeded. Seed every generator that "
        "makes or orders it, with the same seed on all ranks: torch.manual_seed, random.seed and numpy.random.seed. If "
        "the inputs come from another model, name the data with isograd.samples.",
        step.index);
    return;
  }
  const Comparison first = compare(step.parallel, step.readers, step.plain, "");
  relation = first.relation;
  same_passes = cuts_of(step.parallel, step.readers) == cuts_of(step.plain, {0});
  const std::vector<int> feeders(first.parallel.feeders.begin(), first.parallel.feeders.end());
  if (relation == Relation::Other) finding.message = why_other(first, step);
  if (relation == Relation::Partial && first.parallel.counts.size() == first.alone.counts.size()) {
    std::set<int> ranks;
    for (const auto& [digest, readers] : first.parallel.ranks) {
      if (readers.size() > 1) ranks.insert(readers.begin(), readers.end());
    }
    const std::vector<int> repeating(ranks.begin(), ranks.end());
    finding = finding_of({Code::RepeatedSamples, step.index, repeating},
                         "{} repeat each other's samples at step {}, so those weigh more than the rest. Check how "
                         "the data is divided among the ranks.",
                         numbered("rank", repeating), step.index);
  } else if (relation == Relation::Partial) {
    finding = finding_of({Code::PartialBatch, step.index, feeders},
                         "{} repeat each other's samples at step {}, and {} of the batch's {} reach no rank. The "
                         "sampler probably ignores the rank.",
                         numbered("rank", feeders), step.index,
                         first.alone.counts.size() - first.parallel.counts.size(), first.alone.counts.size());
  }
  if (relation == Relation::Repeated) {
    finding = finding_of({Code::RepeatedSamples, step.index, feeders},
                         "{} read the same {} at step {}, so together they do the work of one process. The sampler "
                         "probably ignores the rank. If that is meant, add --accept repeated-samples.",
                         numbered("rank", feeders), count_of(first.alone.total, "sample"), step.index);
  }
  for (const Input& input : passes.front()->inputs) {
    const Comparison other = compare(step.parallel, step.readers, step.plain, input.name);
    // A mask or a table of positions comes once with every pass, so only what it holds counts.
    const auto common = static_cast<size_t>(in_common(other.parallel, other.alone));
    const bool alike =
        other.parallel.total == 0 || (common == other.parallel.counts.size() && common == other.alone.counts.size());
    if (other.relation == Relation::Other && !alike) differing_input = input.name;
  }
}

}  // namespace isograd::judge::script
