#include "harness/worker/trial.hpp"

#include "harness/measure/stopwatch.hpp"
#include "harness/plan/cost.hpp"

namespace isograd {
namespace {

/// Every rank's values, a row each. It also lines the ranks up for the next call.
at::Tensor share(Communicator& host, at::ArrayRef<double> own) {
  const at::Tensor all = at::empty({host.size(), static_cast<int64_t>(own.size())}, at::kDouble);
  host.all_gather(all, at::tensor(own, at::kDouble))->wait();
  return all;
}

}  // namespace

TimedCall time_call(const Trial& trial, Communicator& host) {
  Stopwatch watch(trial.device());
  trial.reset();
  share(host, {0.0});
  watch.start();
  trial.run();
  watch.stop();
  const Stopwatch::Reading own = watch.take();
  const at::Tensor all = share(host, {own.seconds, own.cpu_seconds, trial.is_right() ? 0.0 : 1.0});
  TimedCall call{trial.bytes(), all.select(1, 0).max().item<double>(), all.select(1, 1).min().item<double>()};
  for (int rank = 0; rank < host.size(); ++rank) {
    if (all[rank][2].item<double>() != 0) call.wrong_ranks.push_back(rank);
  }
  return call;
}

std::vector<TimedCall> time_sizes(Communicator& group, Operation operation, Communicator& host, at::Device device) {
  constexpr double slow = 0.02;
  const int64_t largest = device.is_cpu() ? 1 << 22 : 1 << 28;
  std::vector<TimedCall> sizes;
  for (int64_t bytes = 1 << 12; bytes <= largest && (sizes.size() < 2 || sizes.back().seconds < slow); bytes *= 4) {
    const Trial trial(group, operation, bytes, device);
    TimedCall& best = sizes.emplace_back(time_call(trial, host));
    for (int again = 0; again < 2; ++again) {
      TimedCall call = time_call(trial, host);
      if (call.seconds < best.seconds) std::swap(call, best);
      if (best.wrong_ranks.empty()) best.wrong_ranks = call.wrong_ranks;
    }
  }
  return sizes;
}

std::vector<Group> timed_groups(const Layout& layout, int rank) {
  const Mesh mesh(layout);
  std::vector<Group> groups;
  for (const Axis axis : mesh.axes()) groups.push_back(mesh.group(rank, {axis}));
  if (layout.ep > 1) groups.push_back(mesh.expert_group(rank));
  return groups;
}

CollectiveResult collective_row(const Group& group, Operation operation, const TimedCall& call) {
  const std::string name = operation == Operation::Exchange ? "send" : operation_name(operation);
  const double carried = static_cast<double>(call.bytes) * bus_factor(name, group.size());
  return {group.name, name, group.size(), call.bytes, call.seconds, carried / call.seconds, call.wrong_ranks};
}

std::vector<CollectiveResult> time_links(const Layout& layout, Communicator& world, Communicator& host,
                                         at::Device device) {
  std::vector<CollectiveResult> rows;
  for (const Group& members : timed_groups(layout, world.rank())) {
    const CommunicatorPtr group = world.subgroup(members.name, members.ranks);
    for (const Operation operation : timed_operations) {
      for (const TimedCall& call : time_sizes(*group, operation, host, device))
        rows.push_back(collective_row(members, operation, call));
    }
  }
  return rows;
}

}  // namespace isograd
