#pragma once

#include "harness/plan/cost.hpp"

// A step's time on a cluster whose products and links have been measured.

namespace isograd {

/// The measured collectives of groups of one kind.
struct LinkTimes {
  int ranks = 0;  ///< Of a group. 0 if none was measured.
  int ranks_on_a_host = 1;
  std::map<std::string, std::map<int64_t, double>> seconds = {};  ///< By operation and bytes.

  /// Of one call in a group of another size.
  double of_call(const std::string& operation, int group_size, double bytes) const;
};

struct Calibration {
  bool on_gpus = false;
  double flops = 0;  ///< The rate of one rank's products.
  int ranks_per_host = 1;
  double ranks_per_core = 1;  ///< Over 1 where they take turns.
  LinkTimes within_hosts = {};
  LinkTimes across_hosts = {};
};

struct PredictedStep {
  // Of the slowest rank. They add up to the step.
  double compute_seconds = 0;
  double exposed_seconds = 0;
  double bubble_seconds = 0;
  double mean_compute_seconds = 0;  ///< Over all ranks.
  int64_t peak_memory_bytes = 0;
  /// Some group spans hosts, and only links within one were measured, or the other way round.
  bool borrows_links = false;

  double seconds() const { return compute_seconds + exposed_seconds + bubble_seconds; }
};

PredictedStep predict_step(const Workload& workload, const Layout& layout, const Calibration& calibration);

}  // namespace isograd
