// Data-parallel ranks see different samples and noise.

#include "harness/judge/audit/checks.hpp"
#include "harness/support/hash.hpp"

namespace isograd::judge::audit {
namespace {

/// Equal for ranks that compute with the same parts of the same weights.
uint64_t weights_of(const Step& step, int rank) {
  std::string names = fmt::to_string(step.layout.stage_of(rank));
  for (const Source& source : step.records.at(rank).sources) names += source.name + source.part;
  return hash_text(names);
}

bool do_the_same_work(const StepRecord& a, const StepRecord& b) {
  const auto is_same = [](const Source& one, const Source& other) {
    return distance(one.sums, other.sums) <= 1e-3 * one.sums.at(signs);
  };
  if (a.inputs != b.inputs) return a.batch && a.batch == b.batch && !a.splits_model();
  // With equal inputs, only other labels or other masks can give other gradients.
  return (!a.sources.empty() && std::ranges::equal(a.sources, b.sources, is_same)) || (a.draws && !a.splits_model());
}

std::vector<int> repeating_ranks(const Step& step) {
  std::map<std::pair<uint64_t, std::vector<int64_t>>, int> firsts;
  std::set<int> ranks;
  for (const auto& [rank, record] : step.records) {
    if (record.samples == 0) continue;
    const uint64_t weights = weights_of(step, rank);
    for (const std::vector<int64_t>& data : {record.inputs, std::vector{record.batch.value_or(-rank - 1)}}) {
      const int first = firsts.try_emplace({weights, data}, rank).first->second;
      if (first != rank && do_the_same_work(step.records.at(first), record)) ranks.insert({first, rank});
    }
  }
  return {ranks.begin(), ranks.end()};
}

void check_noise(const Step& step, Recollection& past, Book& book) {
  std::map<std::pair<std::string, double>, int> firsts;
  for (const auto& [rank, record] : step.records) {
    for (const Values& draw : record.splits_model() ? std::vector<Values>{} : record.noise) {
      const int first = firsts.try_emplace({draw.name, draw.sums.front()}, rank).first->second;
      if (step.records.at(first).inputs == record.inputs) continue;
      // One draw may be an evaluation's.
      if (++past.shared_noises < 2) return;
      book.report("data",
                  finding_of({draw.is_inside ? Code::SharedMasks : Code::SharedNoise, step.index, {first, rank}},
                             "at step {}, ranks draw the same noise for different samples, at {}. Seed each rank "
                             "differently after the model is made.",
                             step.index, printable(draw.name)));
      return;
    }
  }
}

}  // namespace

void check_data(const Step& step, Recollection& past, Book& book) {
  book.explain("data", "no two ranks' samples, and no two epochs, could be compared");
  if (step.ranks_with(&StepRecord::samples).size() < 2) return;
  book.score("data", 0, step.index);
  const std::vector<int> ranks = repeating_ranks(step);
  // A sampler fills an epoch's last batch with samples that other ranks have too.
  if (book.persists("repeats", !ranks.empty())) {
    book.report("data",
                finding_of({Code::RepeatedSamples, step.index, ranks},
                           "{} train the same weights on the same samples at step {}, so they repeat each other's "
                           "work. Give each its own, as a DistributedSampler does.",
                           numbered("rank", ranks), step.index));
  }
  if (ranks.empty()) check_noise(step, past, book);
}

}  // namespace isograd::judge::audit
