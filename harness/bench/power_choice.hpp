#pragma once

#include "reports/model/bench_result.hpp"

namespace isograd {

struct PowerGoal {
  std::string kind = "slowdown";  ///< Or "energy", "time" or "cost".
  double slowdown = 1.1;          ///< The most that "slowdown" allows, against the fastest limit.
  double eta = 0.5;               ///< The weight of energy in "cost".
};

/// The limit in watts. `most_watts` is what all the job's GPUs together can be allowed. Throws if the goal needs an
/// energy that a point lacks.
double choose_power_limit(const std::vector<PowerPoint>& points, const PowerGoal& goal, double most_watts);

}  // namespace isograd
