#include "harness/worker/collectives.hpp"

#include <benchmark/benchmark.h>

#include "harness/faults/faults.hpp"
#include "harness/worker/trial.hpp"

namespace isograd {
namespace {

struct Benchmarked {
  Group members;
  Operation operation;
  TimedCall median = {};
};

class MedianReporter : public benchmark::BenchmarkReporter {
 public:
  explicit MedianReporter(std::deque<Benchmarked>& all) : all_(all) {}
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.aggregate_name == "median")
        all_.at(static_cast<size_t>(run.family_index)).median.seconds = run.GetAdjustedRealTime();
    }
  }

 private:
  std::deque<Benchmarked>& all_;
};

void measure(benchmark::State& state, const Trial& trial, Communicator& host, TimedCall& median) {
  median.bytes = trial.bytes();
  const auto once = [&] {
    const TimedCall call = time_call(trial, host);
    for (const int rank : call.wrong_ranks) {
      if (!contains(median.wrong_ranks, rank)) median.wrong_ranks.push_back(rank);
    }
    return call.seconds;
  };
  once();
  while (state.KeepRunning()) state.SetIterationTime(once());
}

}  // namespace

CaseEnding benchmark_collectives(const Case& c, const CommunicatorPtr& world, Communicator& host, at::Device device) {
  const CommunicatorPtr carrier = c.inject == "bit-flip" ? with_flipped_bit(world) : world;
  const Shape sizes =
      device.is_cpu() ? Shape{1 << 12, 1 << 16, 1 << 20, 1 << 24} : Shape{1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 28};
  std::deque<Benchmarked> all;
  for (const Group& members : timed_groups(c.layout, world->rank())) {
    const CommunicatorPtr group = carrier->subgroup(members.name, members.ranks);
    for (const Operation operation : timed_operations) {
      for (const int64_t bytes : sizes) {
        TimedCall& median = all.emplace_back(Benchmarked{members, operation}).median;
        // The library would choose a count of its own on each rank, and they would then wait for each other for ever.
        benchmark::RegisterBenchmark(fmt::format("{}/{}/{}", members.name, operation_name(operation), bytes).c_str(),
                                     [=, &host, &median](benchmark::State& state) {
                                       measure(state, Trial(*group, operation, bytes, device), host, median);
                                     })
            ->Iterations(std::clamp<int64_t>((1 << 22) / bytes, 1, 20))
            ->Repetitions(5)
            ->UseManualTime()
            ->Unit(benchmark::kSecond);
      }
    }
  }
  MedianReporter reporter(all);
  if (!all.empty()) benchmark::RunSpecifiedBenchmarks(&reporter, "all");
  benchmark::ClearRegisteredBenchmarks();
  std::vector<CollectiveResult> rows;
  for (const auto& [members, operation, median] : all) rows.push_back(collective_row(members, operation, median));
  return {.result = encode(rows)};
}

}  // namespace isograd
