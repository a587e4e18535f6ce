#pragma once

#include "reports/compare/history.hpp"

namespace isograd {

struct GateOptions {
  double threshold = 0.1;  ///< The least change that counts, as a share.
  size_t shown = 14;       ///< The earlier runs that stand beside the judged one.
};

/// The judged run against `level`, which is the history's.
Comparison compare_runs(const History& history, Level level, const GateOptions& options);

/// Adds every night's figures and their steps, for the page.
void add_tracks(const History& history, Comparison& comparison);

/// What was compared, by gauge.
struct Tally {
  std::map<std::string_view, int> compared;
  std::map<std::string_view, int> left_out;
  int results = 0;
};
/// Sets the status and the verdict.
void conclude(const History& history, const Level& level, const Tally& tally, Comparison& comparison);

}  // namespace isograd
