#pragma once

#include "harness/workflow/placed_suite.hpp"

namespace isograd {

struct ConformanceListener {
  /// With nothing as a case starts, and then every few seconds with what is being done.
  std::function<void(const Case&, const std::string&)> on_progress = [](const Case&, const std::string&) {};
  std::function<void(size_t, const CaseResult&)> on_result = [](size_t, const CaseResult&) {};
  bool publishes = true;  ///< Else the results are trials, which the report does not get.
};

/// Runs, judges and publishes a suite's cases, with one launch for each engine and world size, and for each large case.
/// The judge works on one case while the next runs.
void run_conformance(Driver& driver, const PlacedSuite& placed, const ConformanceListener& listener);

}  // namespace isograd
