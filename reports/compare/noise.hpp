#pragma once

#include "reports/compare/comparison.hpp"

// How far a figure may move with nothing changed. docs/compare.md gives the reasons.

namespace isograd {

/// One run's figure, as a logarithm.
struct Reading {
  double value = 0;
  double measured = 0;  ///< The variance that the run's own repeats show.
  double assumed = 0;   ///< The variance between runs, until nights show it.
};

/// A case's time, or a figure that is proportional to it.
Reading timed_reading(double figure, const CaseResult& result);
Reading exact_reading(double figure);
/// Of the mean over cases, whose own noise averages out while the machine's drift does not.
Reading mean_reading(const std::vector<Reading>& cases);

struct Standard {
  double threshold;
  size_t comparisons;  ///< That are made together, and share one chance of a false alarm.
  bool more_is_better;
};

Change judge_change(const std::vector<Reading>& baseline, const Reading& last, const Standard& standard);

}  // namespace isograd
