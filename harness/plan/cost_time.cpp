#include "harness/plan/cost.hpp"

namespace isograd {
namespace {

/// Forward FLOPs for one token, of a whole chunk and of the part that backward computes again.
struct ChunkCost {
  double forward = 0;
  double recomputed = 0;
  double surveyed = 0;
};

std::vector<ChunkCost> chunk_costs(const Workload& workload, const Layout& layout) {
  const Architecture model(workload.model);
  const std::vector<Range> chunks = chunk_segments(workload, layout);
  std::vector<ChunkCost> costs(chunks.size());
  for (size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    const Range segments = chunks[chunk];
    for (auto segment = static_cast<int>(segments.begin); segment < segments.end; ++segment) {
      const double forward = model.flops_per_token(segment, workload.seq_len) / 3;
      costs[chunk].forward += forward;
      if (model.segments[segment].kind == SegmentKind::Head) continue;
      if (layout.recompute) costs[chunk].recomputed += forward;
      if (needs_survey(workload, layout)) costs[chunk].surveyed += forward;
    }
  }
  return costs;
}

}  // namespace

double stage_flops_per_token(const Workload& workload, const Layout& layout, int stage) {
  const std::vector<ChunkCost> costs = chunk_costs(workload, layout);
  double flops = 0;
  for (int chunk = stage; chunk < std::ssize(costs); chunk += layout.pp)
    flops += 3 * costs[chunk].forward + costs[chunk].recomputed + costs[chunk].surveyed;
  return flops;
}

std::vector<double> predict_stage_bubbles(const Workload& workload, const Layout& layout, const Schedule& schedule) {
  const std::vector<ChunkCost> costs = chunk_costs(workload, layout);
  const Range rows = Range{0, workload.batch}.part(0, layout.dp());
  const TaskCost uniform = uniform_cost(schedule);
  const auto cost = [&](const Task& task) {
    const ChunkCost& chunk = costs[task.chunk];
    const double per_token = uniform(task) * chunk.forward + (task.phase == Phase::Backward ? chunk.recomputed : 0);
    return per_token * static_cast<double>(rows.part(task.microbatch, layout.passes()).size());
  };
  const Simulation run = simulate(schedule, cost, Links::Overlapped);
  std::vector<double> shares;
  for (const std::vector<TimedTask>& tasks : run.stages) {
    double busy = 0;
    for (const TimedTask& task : tasks) busy += task.end - task.start;
    shares.push_back(std::max(0.0, 1 - busy / run.duration));
  }
  return shares;
}

double predict_bubble(const Workload& workload, const Layout& layout, const Schedule& schedule) {
  const std::vector<double> shares = predict_stage_bubbles(workload, layout, schedule);
  return std::accumulate(shares.begin(), shares.end(), 0.0) / layout.pp;
}

}  // namespace isograd
