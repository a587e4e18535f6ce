#include "reports/compare/noise.hpp"

#include <cmath>

#include "harness/support/statistics.hpp"

namespace isograd {
namespace {

// Standard deviations between runs that are assumed: of a machine as a whole, and of one launch on top of that.
constexpr double drift = 0.03;
constexpr double launch = 0.08;
constexpr double shared_launch = 0.16;
constexpr double small_collective = 0.24;
/// The assumptions weigh as much as so many nights.
constexpr int assumed_nights = 4;
constexpr size_t noise_nights = 30;
constexpr double false_alarms = 0.01;

double square(double value) { return value * value; }

std::vector<double> values_of(Readings nights, double Reading::* member = &Reading::value) {
  std::vector<double> values;
  values.reserve(nights.size());
  for (const Reading& night : nights) values.push_back(night.*member);
  return values;
}

/// The middle value, or the lower of the two.
double lower_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[(values.size() - 1) / 2];
}

/// A standard deviation from the median of these distances, which outliers hardly move. It is never under the assumed
/// one: a launch's times fall into a few modes, and a rare one is noise, not an outlier.
double robust_deviation(std::vector<double> distances, double assumed) {
  constexpr double median_distance = 0.6745;
  for (double& distance : distances) distance = std::abs(distance) / median_distance;
  return std::max(lower_median(std::move(distances)), assumed);
}

/// Hodges and Lehmann's: the median of all pairs' means. A plain median would jump between two modes.
double centre_of(const std::vector<double>& values) {
  std::vector<double> means;
  for (size_t i = 0; i < values.size(); ++i) {
    for (size_t j = 0; j <= i; ++j) means.push_back((values[i] + values[j]) / 2);
  }
  return median(std::move(means));
}

/// Each takes fifty halvings, and a suite asks for the same few again and again.
double known_quantile(double probability, int degrees) {
  thread_local std::map<std::pair<double, int>, double> known;
  const auto [entry, is_new] = known.try_emplace({probability, degrees});
  return is_new ? entry->second = student_quantile(probability, degrees) : entry->second;
}

}  // namespace

double median_of(Readings nights) { return median(values_of(nights)); }

Reading timing_noise(const StepSeconds& step, bool oversubscribed) {
  std::vector<double> rounds;
  for (const double seconds : step.round_medians) {
    if (seconds > 0) rounds.push_back(std::log(seconds));
  }
  if (const auto count = static_cast<double>(rounds.size()); count > 1) {
    double squares = 0;
    for (const double round : rounds) squares += square(round - mean(rounds));
    return {0, squares / (count - 1) / count, square(drift)};
  }
  // For a normal distribution, the median's standard error is 0.93 interquartile ranges over the root of the count.
  const double measured = square(0.93 * step.spread.value_or(0)) / std::max(step.samples, 1);
  return {0, measured, square(drift) + square(oversubscribed ? shared_launch : launch)};
}

Reading bandwidth_noise(int64_t bytes) {
  // Small messages measure latency, and whether they fit in a cache.
  return {0, 0, square(drift) + square(bytes < (1 << 22) ? small_collective : launch)};
}

Reading mean_reading(Readings cases) {
  const auto count = static_cast<double>(cases.size());
  Reading all{0, 0, square(drift), cases.front().time};
  for (const Reading& reading : cases) {
    all.value += reading.value / count;
    all.measured += reading.measured / square(count);
    // Cases of one launch share their luck, and a suite has only a few launches.
    all.assumed += (reading.assumed - square(drift)) / count / std::min(count, 4.0);
  }
  return all;
}

Baseline::Baseline(Readings nights, double assumed, const Standard& standard) : nights_(nights), standard_(standard) {
  estimate_noise(assumed);
  rest_on(nights.first(std::min(nights.size(), level_nights)));
  // A gain that has held for as long as a level takes is the new level, so that losing it again shows.
  for (size_t end = anchor_.size(), streak = 0; end < nights.size();) {
    const double shift = nights[end++].value - level_;
    streak = gain(shift) > 0 && is_past_threshold(shift) ? streak + 1 : 0;
    if (streak < level_nights) continue;
    const Readings gained = nights.subspan(end - level_nights, level_nights);
    if (!counts(median_of(gained) - level_, error(1, support_))) continue;
    rest_on(gained);
    streak = 0;
  }
}

/// From the differences between neighbours, which a step or a drift hardly touches, and without the bad nights.
void Baseline::estimate_noise(double assumed) {
  const Readings recent = nights_.last(std::min(nights_.size(), noise_nights));
  usual_measured_ = median(values_of(recent, &Reading::measured));
  const double expected = assumed + usual_measured_;
  std::vector<double> values = values_of(recent);
  // Of two equal groups, the better one is the usual one.
  std::vector<double> losses;
  for (const double value : values) losses.push_back(-gain(value));
  const double centre = -gain(lower_median(losses));
  for (double& value : values) value -= centre;
  const double reach = 3.5 * robust_deviation(values, std::sqrt(expected));
  std::erase_if(values, [&](double value) { return std::abs(value) > reach && is_past_threshold(value); });

  std::vector<double> differences;
  for (size_t i = 1; i < values.size(); ++i) differences.push_back((values[i] - values[i - 1]) / std::sqrt(2.0));
  const double step = 4 * robust_deviation(differences, std::sqrt(expected));
  std::erase_if(differences, [&](double difference) { return std::abs(difference) > step; });
  double squares = assumed_nights * expected;
  for (const double difference : differences) squares += square(difference);
  variance_ =
      std::max({squares / static_cast<double>(assumed_nights + differences.size()), usual_measured_, assumed / 2});
  degrees_ = 2 * assumed_nights + static_cast<int>(differences.size());
}

/// Accidents make nights worse and not better. So where the nights fall into two groups, the better one is the level,
/// even if it is one night.
void Baseline::rest_on(Readings nights) {
  anchor_ = nights;
  std::vector<Reading> ranked(nights.begin(), nights.end());
  std::ranges::sort(ranked, std::greater(), [&](const Reading& night) { return gain(night.value); });
  Readings good = ranked;
  for (size_t count = good.size() - 1; count > 0; --count) {
    const double gap = median_of(good.subspan(count)) - median_of(good.first(count));
    const bool is_apart = is_past_threshold(good[count].value - good[count - 1].value);
    if (is_apart && counts(gap, error(count, good.size() - count))) good = good.first(count);
  }
  level_ = centre_of(values_of(good));
  support_ = good.size();
}

bool Baseline::is_past_threshold(double shift) const {
  return std::abs(std::expm1(shift)) > standard_.threshold + 1e-9;
}

double Baseline::error(size_t some, size_t others) const {
  // A machine keeps its mood for some nights, so each further one adds only two fifths of a night's knowledge.
  const auto share = [](size_t count) { return 1 / (0.6 + 0.4 * static_cast<double>(count)); };
  return std::sqrt(variance_ * (share(some) + share(others)));
}

bool Baseline::counts(double shift, double error) const {
  const double chance = false_alarms / static_cast<double>(std::max<size_t>(standard_.comparisons, 1));
  return is_past_threshold(shift) && std::abs(shift) > known_quantile(1 - chance, degrees_) * error;
}

bool Baseline::is_bad(const Reading& night) const {
  return is_past_threshold(night.value - level_) && gain(night.value - level_) < -3 * std::sqrt(variance_);
}

Change Baseline::change_of(double shift, double error) const {
  Change change{std::exp(shift), std::expm1(known_quantile(0.975, degrees_) * error)};
  if (counts(shift, error)) change.trend = gain(shift) > 0 ? Change::Trend::Better : Change::Trend::Worse;
  if (!is_past_threshold(shift) && change.margin <= standard_.threshold + 1e-9) change.trend = Change::Trend::Same;
  return change;
}

Change Baseline::judge(const Reading& last) const {
  // A last run that was noisier than the others says so itself.
  const double own = std::sqrt(square(error(1, support_)) + std::max(0.0, last.measured - usual_measured_));
  Change alone = change_of(last.value - level_, own);
  const double loss = -gain(last.value - level_);
  if (alone.trend == Change::Trend::Worse && loss <= standard_.hiccup &&
      -gain(nights_.back().value - level_) < loss / 2)
    alone.trend = Change::Trend::Noisy;
  if (alone.trend == Change::Trend::Worse) return alone;
  // What one night cannot show, several can. It is over once the last is nearer to the level than to them.
  const auto since_anchor = static_cast<size_t>(nights_.data() + nights_.size() - anchor_.data());
  for (const size_t runs : {size_t{3}, level_nights}) {
    if (runs > since_anchor) break;
    std::vector<double> values = values_of(nights_.last(runs - 1));
    values.push_back(last.value);
    const double shift = std::max(median(values) - level_, centre_of(values) - level_,
                                  [&](double a, double b) { return gain(a) < gain(b); });
    Change together = change_of(shift, error(runs, support_));
    together.runs = static_cast<int>(runs);
    if (together.trend == Change::Trend::Worse && gain(last.value - level_) < gain(shift) / 2) return together;
  }
  return alone;
}

int64_t Baseline::first_bad(Readings nights, const Reading& last, const Change& change) const {
  const double noticeable = std::max(std::log1p(standard_.threshold), 2 * std::sqrt(variance_));
  const double border = std::max(std::min(std::abs(std::log(change.ratio)) / 2, noticeable), 1e-9);
  // Each night votes, and none outweighs another, so an accident before the change does not pass for its start.
  int64_t first = last.time;
  double votes = 0;
  double most = 0;
  for (size_t i = nights.size(); i-- > 0;) {
    if (nights[i].time < anchor_.front().time) break;
    votes += std::clamp(-gain(nights[i].value - level_) / border - 1, -1.0, 0.5);
    if (votes <= most) continue;
    most = votes;
    first = nights[i].time;
  }
  return first;
}

std::vector<Track::Step> Baseline::steps() const {
  constexpr size_t shortest = 3;
  const auto mean_of = [](Readings nights) { return mean(values_of(nights)); };
  std::vector<Track::Step> steps;
  double sharpest = 0;
  size_t settled = 0;  // The nights before this belong to an earlier step.
  for (size_t at = 1; at + shortest <= nights_.size(); ++at) {
    if (!steps.empty() && at >= steps.back().night + shortest) settled = steps.back().night;
    const Readings before = nights_.subspan(settled, at - settled).last(std::min(at - settled, level_nights));
    const Readings after = nights_.subspan(at, std::min(nights_.size() - at, level_nights));
    const double shift = median_of(after) - median_of(before);
    const auto has_moved = [&](const Reading& night) { return (night.value - median_of(before)) / shift > 0.5; };
    if (!counts(shift, error(before.size(), after.size())) || !std::ranges::all_of(after.first(shortest), has_moved))
      continue;
    const double sharpness = std::abs(mean_of(after) - mean_of(before));
    const bool is_same_step = !steps.empty() && std::cmp_less(settled, steps.back().night);
    if (is_same_step && sharpness <= sharpest) continue;
    if (is_same_step) steps.pop_back();
    steps.push_back({static_cast<int>(at), std::exp(shift)});
    sharpest = sharpness;
  }
  return steps;
}

}  // namespace isograd
