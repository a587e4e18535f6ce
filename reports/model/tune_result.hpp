#pragma once

#include "harness/support/fields.hpp"

// What `isograd tune` adds to the result of the layout that it chose.
namespace isograd {

struct TunedLayout {
  std::string layout;
  double predicted_seconds = 0;
  int64_t predicted_memory_bytes = 0;
  int rounds = 0;
  std::optional<double> step_seconds = {};
  std::optional<int64_t> peak_memory_bytes = {};
  std::optional<double> energy_joules = {};
  std::string dropped = {};  ///< Why it could not win, if that was not its figures.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(layout, predicted_seconds, predicted_memory_bytes, rounds, step_seconds, peak_memory_bytes,
                   energy_joules, dropped);
  }
};

struct FrameworkFlags {
  std::string framework;
  std::string flags;  ///< Empty if it has no such layout.
  Strings notes = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(framework, flags, notes); }
};

struct TuneResult {
  std::string goal;
  int listed = 0;  ///< The layouts that fit.
  std::optional<int64_t> memory_limit_bytes = {};
  /// Those that were timed, the best first, and then those that are predicted to trade speed for memory best.
  std::vector<TunedLayout> layouts = {};
  std::optional<double> prediction_error = {};  ///< The median, over the timed layouts that did not calibrate it.
  std::vector<FrameworkFlags> frameworks = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(goal, listed, memory_limit_bytes, layouts, prediction_error, frameworks);
  }
};

}  // namespace isograd
