#pragma once

#include "harness/support/fields.hpp"

// What `isograd bench` adds to a case's result.
namespace isograd {

struct PowerPoint {
  double limit_watts = 0;  ///< Of each GPU.
  double step_seconds = 0;
  std::optional<double> energy_joules;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(limit_watts, step_seconds, energy_joules); }
};

struct PowerSweep {
  std::string goal;
  double chosen_watts = 0;
  std::vector<PowerPoint> points;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(goal, chosen_watts, points); }
};

struct CollectiveResult {
  std::string axis;
  std::string operation;
  int ranks = 0;
  int64_t bytes = 0;   ///< Of the whole array.
  double seconds = 0;  ///< The median of the slowest rank's.
  double bus_bytes_per_second = 0;
  std::vector<int> wrong_ranks;  ///< Those that ever got a wrong result.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(axis, operation, ranks, bytes, seconds, bus_bytes_per_second, wrong_ranks);
  }
};

struct BenchResult {
  int rounds = 0;
  bool settled = false;                 ///< The interval came within the margin before the time was up.
  std::optional<std::string> gated_on;  ///< The smaller case whose checks these are.
  double flops_per_token = 0;
  std::string flops_formula = "torchtitan: 6N + 12 * layers * heads * head_dim * seq_len";
  std::optional<double> peak_flops;  ///< Of one device.
  std::optional<std::string> peak_source;
  std::optional<std::string> scaling;
  std::optional<std::string> scaling_base;
  std::optional<std::string> timeline;  ///< From the report's folder.
  std::optional<PowerSweep> power;
  std::vector<CollectiveResult> collectives;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(rounds, settled, gated_on, flops_per_token, flops_formula, peak_flops, peak_source, scaling,
                   scaling_base, timeline, power, collectives);
  }
};

}  // namespace isograd
