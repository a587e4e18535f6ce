#include "harness/bench/power_choice.hpp"

#include "harness/support/error.hpp"

namespace isograd {

double choose_power_limit(const std::vector<PowerPoint>& points, const PowerGoal& goal, double most_watts) {
  const double fastest = std::ranges::min(points, {}, &PowerPoint::step_seconds).step_seconds;
  const auto cost = [&](const PowerPoint& point) -> double {
    if (goal.kind == "slowdown") return point.step_seconds <= goal.slowdown * fastest ? point.limit_watts : INFINITY;
    if (goal.kind == "time") return point.step_seconds;
    if (!point.energy_joules)
      fail("the goal {} needs each limit's energy, and that at {} W was not measured", quote(goal.kind),
           point.limit_watts);
    const double eta = goal.kind == "energy" ? 1 : goal.eta;
    return eta * *point.energy_joules + (1 - eta) * most_watts * point.step_seconds;
  };
  // Of equals, the lower limit.
  return std::ranges::min(points, {},
                          [&](const PowerPoint& point) { return std::pair(cost(point), point.limit_watts); })
      .limit_watts;
}

}  // namespace isograd
