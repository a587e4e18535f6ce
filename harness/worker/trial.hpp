#pragma once

#include "harness/comm/communicator.hpp"
#include "harness/plan/mesh.hpp"
#include "reports/model/bench_result.hpp"

namespace isograd {

/// One call, with its inputs and the one right result. Values are small whole numbers, so every sum is exact.
class Trial {
 public:
  Trial(Communicator& group, Operation operation, int64_t bytes, at::Device device)
      : group_(group),
        operation_(operation),
        elements_(round_up(bytes / 4, group.size())),
        options_(at::dtype(at::kFloat).device(device)) {
    const int64_t part = elements_ / group.size();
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

  int64_t bytes() const { return 4 * elements_; }
  at::Device device() const { return options_.device(); }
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
    constexpr int64_t period = 251;
    const at::Tensor once = (at::arange(period, options_.dtype(at::kLong)) * (rank + 1) + rank).remainder(period);
    return once.to(at::kFloat).repeat(elements_ / period + 1).narrow(0, 0, elements_);
  }

  Communicator& group_;
  Operation operation_;
  int64_t elements_;
  at::TensorOptions options_;
  at::Tensor source_;
  at::Tensor expected_;
  at::Tensor output_;
};

/// One call on all ranks of `host`, each in its own group.
struct TimedCall {
  int64_t bytes = 0;
  double seconds = 0;      ///< The slowest rank's.
  double cpu_seconds = 0;  ///< The least of any rank.
  std::vector<int> wrong_ranks = {};
};
TimedCall time_call(const Trial& trial, Communicator& host);

/// The quickest of three calls for each size, from 4 kB upwards. It stops at a size that is slow, so that a slow link
/// costs little more than a fast one.
std::vector<TimedCall> time_sizes(Communicator& group, Operation operation, Communicator& host, at::Device device);

constexpr std::array timed_operations = {Operation::AllReduce, Operation::AllGather, Operation::ReduceScatter,
                                         Operation::AllToAll, Operation::Exchange};
/// A rank's group along each axis, and that of its experts.
std::vector<Group> timed_groups(const Layout& layout, int rank);
CollectiveResult collective_row(const Group& group, Operation operation, const TimedCall& call);

/// `time_sizes` of each operation in each of those groups.
std::vector<CollectiveResult> time_links(const Layout& layout, Communicator& world, Communicator& host,
                                         at::Device device);

}  // namespace isograd
