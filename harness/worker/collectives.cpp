#include "harness/worker/collectives.hpp"

#include <benchmark/benchmark.h>

#include "harness/faults/faults.hpp"
#include "harness/measure/stopwatch.hpp"
#include "harness/plan/mesh.hpp"
#include "reports/model/bench_result.hpp"

namespace isograd {
namespace {

/// One call, with its inputs and the one right result. Values are small whole numbers, so every sum is exact.
class Trial {
 public:
  Trial(Communicator& group, Operation operation, int64_t elements, at::Device device)
      : group_(group), operation_(operation), elements_(elements), options_(at::dtype(at::kFloat).device(device)) {
    const int64_t part = elements / group.size();
    if (operation == Operation::AllGather) {
      std::vector<at::Tensor> parts;
      for (int rank = 0; rank < group.size(); ++rank) parts.push_back(values_of(rank).narrow(0, 0, part));
      source_ = parts[group.rank()];
      expected_ = at::cat(parts);
    } else if (operation == Operation::AllToAll) {
      std::vector<at::Tensor> parts;
      for (int rank = 0; rank < group.size(); ++rank)
        parts.push_back(values_of(rank).narrow(0, part * group.rank(), part));
      source_ = values_of(group.rank()).view({-1, part});
      expected_ = at::stack(parts);
    } else if (operation == Operation::Exchange) {
      source_ = values_of(group.rank());
      expected_ = values_of(neighbour(-1));
    } else {
      source_ = values_of(group.rank());
      expected_ = at::zeros_like(source_);
      for (int rank = 0; rank < group.size(); ++rank) expected_ += values_of(rank);
      if (operation == Operation::ReduceScatter) expected_ = expected_.narrow(0, part * group.rank(), part);
    }
    output_ = at::empty_like(expected_);
  }

  /// So that an earlier result cannot stand in for a missing one.
  void reset() const { operation_ == Operation::AllReduce ? output_.copy_(source_) : output_.fill_(-1); }
  bool is_right() const { return output_.equal(expected_); }

  void run() const {
    if (operation_ == Operation::AllReduce) group_.all_reduce(output_)->wait();
    if (operation_ == Operation::AllGather) group_.all_gather(output_, source_)->wait();
    if (operation_ == Operation::ReduceScatter) group_.reduce_scatter(output_, source_)->wait();
    if (operation_ == Operation::AllToAll) group_.all_to_all(output_, source_)->wait();
    if (operation_ == Operation::Exchange)
      group_.exchange({{true, neighbour(1), source_}, {false, neighbour(-1), output_}})->wait();
  }

 private:
  int neighbour(int offset) const { return (group_.rank() + offset + group_.size()) % group_.size(); }
  /// They depend on rank and index, with a prime period, so that a misplaced part shows.
  at::Tensor values_of(int rank) const {
    return (at::arange(elements_, options_.dtype(at::kLong)) * (rank + 1) + rank).remainder(251).to(at::kFloat);
  }

  Communicator& group_;
  Operation operation_;
  int64_t elements_;
  at::TensorOptions options_;
  at::Tensor source_;
  at::Tensor expected_;
  at::Tensor output_;
};

/// As nccl-tests: what a link must carry, whatever the number of ranks.
double bus_factor(Operation operation, int ranks) {
  if (operation == Operation::Exchange) return 1;
  return (operation == Operation::AllReduce ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

class MedianReporter : public benchmark::BenchmarkReporter {
 public:
  explicit MedianReporter(std::deque<CollectiveResult>& rows) : rows_(rows) {}
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& runs) override {
    for (const Run& run : runs) {
      if (run.aggregate_name == "median")
        rows_.at(static_cast<size_t>(run.family_index)).seconds = run.GetAdjustedRealTime();
    }
  }

 private:
  std::deque<CollectiveResult>& rows_;
};

/// The slowest rank's time, and notes who got a wrong result. It also lines the ranks up for the next call.
double agree(Communicator& host, double seconds, bool right, CollectiveResult& row) {
  const at::Tensor all = at::empty({host.size(), 2}, at::kDouble);
  host.all_gather(all, at::tensor({seconds, right ? 0.0 : 1.0}, at::kDouble))->wait();
  for (int rank = 0; rank < host.size(); ++rank) {
    if (all[rank][1].item<double>() != 0 && !contains(row.wrong_ranks, rank)) row.wrong_ranks.push_back(rank);
  }
  return all.select(1, 0).max().item<double>();
}

void measure(benchmark::State& state, const Trial& trial, Communicator& host, at::Device device,
             CollectiveResult& row) {
  Stopwatch watch(device);
  const auto once = [&] {
    trial.reset();
    agree(host, 0, true, row);
    watch.start();
    trial.run();
    watch.stop();
    const double seconds = watch.take().seconds;
    return agree(host, seconds, trial.is_right(), row);
  };
  once();
  while (state.KeepRunning()) state.SetIterationTime(once());
}

}  // namespace

CaseEnding benchmark_collectives(const Case& c, const CommunicatorPtr& world, Communicator& host, at::Device device) {
  const Mesh mesh(c.layout);
  const CommunicatorPtr carrier = c.inject == "bit-flip" ? with_flipped_bit(world) : world;
  const Shape sizes =
      device.is_cpu() ? Shape{1 << 12, 1 << 16, 1 << 20, 1 << 24} : Shape{1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 28};
  std::deque<CollectiveResult> rows;
  std::vector<Group> groups;
  for (const Axis axis : mesh.axes()) groups.push_back(mesh.group(world->rank(), {axis}));
  if (c.layout.ep > 1) groups.push_back(mesh.expert_group(world->rank()));
  for (const Group& members : groups) {
    const CommunicatorPtr group = carrier->subgroup(members.name, members.ranks);
    for (const Operation operation : {Operation::AllReduce, Operation::AllGather, Operation::ReduceScatter,
                                      Operation::AllToAll, Operation::Exchange}) {
      for (const int64_t bytes : sizes) {
        const int64_t elements = round_up(bytes / 4, group->size());
        CollectiveResult& row =
            rows.emplace_back(CollectiveResult{members.name,
                                               operation == Operation::Exchange ? "send" : operation_name(operation),
                                               group->size(),
                                               4 * elements,
                                               0,
                                               0,
                                               {}});
        row.bus_bytes_per_second = static_cast<double>(row.bytes) * bus_factor(operation, row.ranks);
        // The library would choose a count of its own on each rank, and they would then wait for each other for ever.
        benchmark::RegisterBenchmark(fmt::format("{}/{}/{}", row.axis, row.operation, row.bytes).c_str(),
                                     [=, &host, &row](benchmark::State& state) {
                                       measure(state, Trial(*group, operation, elements, device), host, device, row);
                                     })
            ->Iterations(std::clamp<int64_t>((1 << 22) / bytes, 1, 20))
            ->Repetitions(5)
            ->UseManualTime()
            ->Unit(benchmark::kSecond);
      }
    }
  }
  MedianReporter reporter(rows);
  if (!rows.empty()) benchmark::RunSpecifiedBenchmarks(&reporter, "all");
  benchmark::ClearRegisteredBenchmarks();
  for (CollectiveResult& row : rows) row.bus_bytes_per_second /= row.seconds;
  return {.result = encode(std::vector(rows.begin(), rows.end()))};
}

}  // namespace isograd
