#include "reports/compare/noise.hpp"

#include <cmath>

#include "harness/support/statistics.hpp"

namespace isograd {
namespace {

// Standard deviations between runs that are assumed: of a machine as a whole, and of one launch on top of that.
constexpr double drift = 0.03;
constexpr double launch = 0.08;
constexpr double shared_launch = 0.16;
/// The assumptions weigh as much as so many nights.
constexpr int assumed_nights = 4;
constexpr double false_alarms = 0.01;

double square(double value) { return value * value; }

/// From their mean.
double sum_of_squares(const std::vector<double>& values) {
  const double centre = mean(values);
  double sum = 0;
  for (const double value : values) sum += square(value - centre);
  return sum;
}

}  // namespace

Reading timed_reading(double figure, const CaseResult& result) {
  const StepSeconds step = result.verdict.metrics.step_seconds.value_or(StepSeconds{});
  std::vector<double> rounds;
  for (const double seconds : step.round_medians) {
    if (seconds > 0) rounds.push_back(std::log(seconds));
  }
  const auto count = static_cast<double>(rounds.size());
  if (count > 1) return {std::log(figure), sum_of_squares(rounds) / (count - 1) / count, square(drift)};
  // For a normal distribution, the median's standard error is 0.93 interquartile ranges over the root of the count.
  const double measured = square(0.93 * step.spread.value_or(0)) / std::max(step.samples, 1);
  return {std::log(figure), measured, square(drift) + square(result.oversubscribed ? shared_launch : launch)};
}

Reading exact_reading(double figure) { return {std::log(figure)}; }

Reading mean_reading(const std::vector<Reading>& cases) {
  const auto count = static_cast<double>(cases.size());
  Reading all{0, 0, square(drift)};
  for (const Reading& reading : cases) {
    all.value += reading.value / count;
    all.measured += reading.measured / square(count);
    // Cases of one launch share their luck, and a suite has only a few launches.
    all.assumed += (reading.assumed - square(drift)) / count / std::min(count, 4.0);
  }
  return all;
}

Change judge_change(const std::vector<Reading>& baseline, const Reading& last, const Standard& standard) {
  std::vector<double> values;
  std::vector<double> measured;
  for (const Reading& night : baseline) {
    values.push_back(night.value);
    measured.push_back(night.measured);
  }
  const auto nights = static_cast<double>(baseline.size());
  const double usual = mean(measured);
  const double expected = last.assumed + usual;
  const double shown = (assumed_nights * expected + sum_of_squares(values)) / (assumed_nights + nights - 1);
  const double of_one = std::max(shown, usual);
  // A last run that was noisier than the others says so itself.
  const double error = std::sqrt(of_one * (1 + 1 / nights) + std::max(0.0, last.measured - usual));
  const int degrees = 2 * assumed_nights + static_cast<int>(baseline.size()) - 1;

  const double shift = last.value - mean(values);
  Change change{std::exp(shift), std::expm1(student_quantile(0.975, degrees) * error)};
  const double chance = false_alarms / static_cast<double>(std::max<size_t>(standard.comparisons, 1));
  if (std::abs(change.ratio - 1) <= standard.threshold + 1e-12) {
    if (change.margin <= standard.threshold + 1e-12) change.trend = Change::Trend::Same;
  } else if (std::abs(shift) > student_quantile(1 - chance, degrees) * error) {
    change.trend = (shift > 0) == standard.more_is_better ? Change::Trend::Better : Change::Trend::Worse;
  }
  return change;
}

}  // namespace isograd
