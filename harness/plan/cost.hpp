#pragma once

#include <map>
#include <string>

#include "harness/plan/rank_plan.hpp"

namespace isograd {

/// Whole-array bytes in one step, under "group/operation", such as "dp_shard/all_gather" or "pp/send".
using Payloads = std::map<std::string, int64_t>;

struct PredictedTraffic {
  Payloads payloads;
  Payloads calls;         ///< How many make up each payload.
  double bytes_sent = 0;  ///< What leaves the rank under ring algorithms.
};

/// As in nccl-tests: the share of a payload that each link carries.
inline double bus_factor(const std::string& operation, int ranks) {
  return operation == "send" ? 1 : (operation == "all_reduce" ? 2.0 : 1.0) * (ranks - 1) / ranks;
}

/// An all-to-all's payload is what a rank puts in. The experts' is that of even routing: for other routing, only its
/// sum over the ranks holds. `is_skipped` is for a step that the loss scaler skips.
PredictedTraffic predict_traffic(const Workload& workload, const RankPlan& plan, bool is_skipped = false);

struct PredictedMemory {
  // Held between steps. These are exact.
  int64_t parameters = 0;  ///< Master weights and working copies.
  int64_t gradients = 0;
  int64_t optimizer = 0;
  /// The most that a step adds: saved activations, gathered units and unreduced gradients. An estimate, since it
  /// leaves out the kernels' scratch space.
  int64_t transient = 0;

  int64_t peak() const { return parameters + gradients + optimizer + transient; }
};

PredictedMemory predict_memory(const Workload& workload, const RankPlan& plan);

/// The FLOPs of one stage's segments for one token, recomputation and the survey included.
double stage_flops_per_token(const Workload& workload, const Layout& layout, int stage);

/// The share of the stages' time spent idle, with each task costed by its FLOPs and links that take no time.
double predict_bubble(const Workload& workload, const Layout& layout, const Schedule& schedule);
/// The same for each stage.
std::vector<double> predict_stage_bubbles(const Workload& workload, const Layout& layout, const Schedule& schedule);

}  // namespace isograd
