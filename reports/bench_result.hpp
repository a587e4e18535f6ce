#pragma once

#include "harness/support/fields.hpp"

// What `isograd bench` adds to a case's result.
namespace isograd {

struct PowerPoint {
  double limit_watts = 0;  ///< Of each GPU.
  double step_seconds = 0;
  std::optional<double> energy_joules;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("limit_watts", self.limit_watts);
    field("step_seconds", self.step_seconds);
    field("energy_joules", self.energy_joules);
  }
};

struct PowerSweep {
  std::string goal;
  double chosen_watts = 0;
  std::vector<PowerPoint> points;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("goal", self.goal);
    field("chosen_watts", self.chosen_watts);
    field("points", self.points);
  }
};

struct CollectiveResult {
  std::string axis;
  std::string operation;
  int ranks = 0;
  int64_t bytes = 0;   ///< Of the whole array.
  double seconds = 0;  ///< The median of the slowest rank's.
  double bus_bytes_per_second = 0;
  std::vector<int> wrong_ranks;  ///< Those that ever got a wrong result.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("axis", self.axis);
    field("operation", self.operation);
    field("ranks", self.ranks);
    field("bytes", self.bytes);
    field("seconds", self.seconds);
    field("bus_bytes_per_second", self.bus_bytes_per_second);
    field("wrong_ranks", self.wrong_ranks);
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

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("rounds", self.rounds);
    field("settled", self.settled);
    field("gated_on", self.gated_on);
    field("flops_per_token", self.flops_per_token);
    field("flops_formula", self.flops_formula);
    field("peak_flops", self.peak_flops);
    field("peak_source", self.peak_source);
    field("scaling", self.scaling);
    field("scaling_base", self.scaling_base);
    field("timeline", self.timeline);
    field("power", self.power);
    field("collectives", self.collectives);
  }
};

}  // namespace isograd
