#pragma once

#include "harness/bench/calibration.hpp"
#include "harness/cli/commands.hpp"

namespace isograd {

/// A step's time on a cluster that is like a measured one.
struct Forecast {
  /// Throws UsageError.
  Forecast(const Case& c, const Report& report, const PlanArguments& arguments);

  std::string text() const;
  Json json() const;

  Calibrated basis;
  PredictedStep step;
  double tokens_per_second = 0;
};

/// One for each case, or none if no calibration is given.
std::vector<Forecast> forecasts_of(const Suite& suite, const PlanArguments& arguments);

}  // namespace isograd
