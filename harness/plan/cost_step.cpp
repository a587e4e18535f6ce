#include "harness/plan/cost_step.hpp"

#include <set>

namespace isograd {
namespace {

/// What a device's other work costs, in FLOPs of its products. They hold for a kind of device, and the calibration
/// gives the scale.
struct Overheads {
  double of_a_byte;     ///< That goes through memory.
  double of_a_segment;  ///< For its calls, in one direction.
};

Overheads overheads_of(bool on_gpus, Precision precision) {
  if (!on_gpus) return {6, 4e6};
  // An H100's data sheet: 3.35 TB/s, against 990 TFLOP/s in bf16 and 67 without tensor cores. A segment has about ten
  // kernels of 5 µs.
  return is_mixed(precision) ? Overheads{200, 3e10} : Overheads{15, 2.5e9};
}

struct Work {
  double of_passes = 0;
  double of_update = 0;
};

Work work_of(const Workload& workload, const RankPlan& plan, const Overheads& overheads) {
  const Architecture model(workload.model);
  const auto master = static_cast<double>(master_bytes(workload.precision));
  const auto tokens = static_cast<double>(plan.step_tokens());
  Work work{tokens * stage_flops_per_token(workload, plan.layout, plan.stage) / plan.tp.size()};
  for (const Instruction& instruction : plan.program) {
    const Op op = instruction.op;
    if (op != Op::Forward && op != Op::Backward && op != Op::Route) continue;
    const SegmentSpec& segment = model.segments[instruction.target];
    // Norms and the residual stream are not split by tp, unless under sp.
    const auto stream =
        static_cast<double>(plan.local_tokens(plan.tokens(instruction.pass)).size() * model.dims.hidden);
    const double calls = segment.kind == SegmentKind::Experts ? 2.0 + static_cast<double>(plan.experts.size()) / 2 : 1;
    const double visits = op == Op::Backward && plan.layout.recompute ? 2 : 1;
    work.of_passes += visits * (calls * overheads.of_a_segment + 6 * stream * master * overheads.of_a_byte);
  }
  for (const Unit& unit : plan.units) {
    for (const Bucket& bucket : unit.buckets) {
      // Each pass reads the weights twice, and adds to their gradients.
      work.of_passes += 4 * plan.layout.passes() * static_cast<double>(bucket.size) * master * overheads.of_a_byte;
      const double moves = bucket.trainable ? 4.0 + 2 * workload.optimizer.state_tensors(bucket.is_orthogonalised) : 0;
      work.of_update += moves * static_cast<double>(bucket.shard.size()) * master * overheads.of_a_byte;
    }
  }
  return work;
}

class StepModel {
 public:
  StepModel(const Workload& workload, const Layout& layout, const Calibration& calibration)
      : workload_(workload), layout_(layout), calibration_(calibration) {}

  PredictedStep predict() {
    const Schedule schedule = make_schedule(layout_);
    const std::vector<double> bubbles = predict_stage_bubbles(workload_, layout_, schedule);
    PredictedStep slowest;
    double all_compute = 0;
    double all_exposed = 0;
    int64_t peak = 0;
    for (const RankClass& ranks : plan_classes(workload_, layout_, schedule)) {
      const PredictedStep own = of_rank(ranks.plan, bubbles[ranks.plan.stage]);
      if (own.seconds() > slowest.seconds()) slowest = own;
      all_compute += own.compute_seconds * static_cast<double>(ranks.ranks.size());
      all_exposed = std::max(all_exposed, own.exposed_seconds);
      peak = std::max(peak, predict_memory(workload_, ranks.plan).peak());
    }
    const double mean = all_compute / layout_.world_size();
    // Ranks that take turns fill each other's bubbles.
    if (const double turns = mean * calibration_.ranks_per_core;
        turns > mean && turns + all_exposed > slowest.seconds())
      slowest = {turns, all_exposed};
    slowest.mean_compute_seconds = mean;
    slowest.peak_memory_bytes = peak;
    slowest.borrows_links = borrows_links_;
    return slowest;
  }

 private:
  /// Of a rank's calls in a step, by what can hide them.
  struct Traffic {
    double blocking = 0;  ///< Inside the passes.
    double behind_passes = 0;
    double behind_backward = 0;  ///< That of the last pass.
    double after_update = 0;
    double of_a_send = 0;
  };

  PredictedStep of_rank(const RankPlan& plan, double bubble) {
    const Work work = work_of(workload_, plan, overheads_of(calibration_.on_gpus, workload_.precision));
    const double passes = work.of_passes / calibration_.flops;
    const Traffic traffic = traffic_of(plan);
    const double busy = std::max(passes + traffic.blocking, traffic.behind_passes);
    // Nothing is left to hide the last unit's.
    const double reduction = std::max(traffic.behind_backward / static_cast<double>(plan.units.size()),
                                      traffic.behind_backward - passes * 0.5 / layout_.passes());
    const double filling = 2.0 * (layout_.pp - 1) * layout_.accumulate * traffic.of_a_send;
    return {passes + work.of_update / calibration_.flops, busy - passes + reduction + traffic.after_update + filling,
            (passes + traffic.blocking) * bubble / (1 - bubble)};
  }

  Traffic traffic_of(const RankPlan& plan) {
    const PredictedTraffic predicted = predict_traffic(workload_, plan);
    const std::map<std::string, const Group*> groups = plan.groups();
    std::set<std::string> of_state;
    for (const Unit& unit : plan.units) {
      for (const Bucket& bucket : unit.buckets) of_state.insert({bucket.shards.name, bucket.copies.name});
    }
    Traffic traffic;
    for (const auto& [key, bytes] : predicted.payloads) {
      const Strings parts = split(key, '/');
      const std::string& operation = parts.back();
      if (operation == "receive") continue;
      const Group& group = *groups.at(parts.front());
      const auto calls = static_cast<double>(predicted.calls.at(key));
      const double each = call_seconds(group, operation, static_cast<double>(bytes) / calls);
      const bool overlaps = can_overlap(group);
      const bool is_state = of_state.contains(group.name) && operation != "send" && operation != "all_to_all";
      if (group.name == plan.pp.name && operation == "send") traffic.of_a_send = each;
      if (is_state && operation != "all_gather") {
        (overlaps ? traffic.behind_backward : traffic.after_update) += calls * each;
      } else if (is_state && layout_.zero < 3) {
        traffic.after_update += calls * each;
      } else {
        (overlaps && (is_state || operation == "send") ? traffic.behind_passes : traffic.blocking) += calls * each;
      }
    }
    return traffic;
  }

  /// Within a host, a CPU rank's own core does the copying.
  bool can_overlap(const Group& group) const {
    return calibration_.on_gpus || (calibration_.across_hosts.ranks > 0 && on_a_host(group) < group.size());
  }

  /// How many of its ranks share the first one's host.
  int on_a_host(const Group& group) const {
    const auto host = [&](int rank) { return rank / calibration_.ranks_per_host; };
    return static_cast<int>(std::ranges::count(group.ranks, host(group.ranks.front()), host));
  }

  double call_seconds(const Group& group, const std::string& operation, double bytes) {
    const LinkTimes& within = calibration_.within_hosts;
    const LinkTimes& across = calibration_.across_hosts;
    const int together = on_a_host(group);
    const bool crosses = together < group.size();
    borrows_links_ = borrows_links_ || (crosses ? across : within).ranks == 0;
    const double near = within.of_call(operation, group.size(), bytes);
    if (across.ranks == 0 || (!crosses && within.ranks > 0)) return near;
    // A ring leaves a host once, however many of its ranks are there, and they share the host's adapters.
    const bool is_ring = crosses && operation != "send" && operation != "all_to_all";
    const double share = is_ring ? static_cast<double>(across.ranks_on_a_host) / together : 1;
    return std::max(near, across.of_call(operation, group.size(), bytes * share));
  }

  const Workload& workload_;
  const Layout& layout_;
  const Calibration& calibration_;
  bool borrows_links_ = false;
};

}  // namespace

double LinkTimes::of_call(const std::string& operation, int group_size, double bytes) const {
  const auto found = seconds.find(operation);
  if (found == seconds.end()) return 0;
  const std::map<int64_t, double>& points = found->second;
  const double latency = points.begin()->second;
  const auto above = points.lower_bound(static_cast<int64_t>(bytes));
  double measured = latency;
  if (above == points.end()) {
    measured = points.rbegin()->second * bytes / static_cast<double>(points.rbegin()->first);
  } else if (above != points.begin()) {
    const auto [size, time] = *std::prev(above);
    measured =
        std::lerp(time, above->second, (bytes - static_cast<double>(size)) / static_cast<double>(above->first - size));
  }
  if (operation == "send") return measured;
  // Libraries carry small messages through trees, and large ones through rings.
  return latency * std::log2(group_size) / std::log2(ranks) +
         std::max(0.0, measured - latency) * bus_factor(operation, group_size) / bus_factor(operation, ranks);
}

PredictedStep predict_step(const Workload& workload, const Layout& layout, const Calibration& calibration) {
  return StepModel(workload, layout, calibration).predict();
}

}  // namespace isograd
