#include "reports/compare/noise.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "harness/support/statistics.hpp"

namespace isograd {
namespace {

using Trend = Change::Trend;

TEST(Noise, StudentsQuantilesAreThoseOfTheTables) {
  EXPECT_NEAR(student_quantile(0.975, 1), 12.706, 1e-3);
  EXPECT_NEAR(student_quantile(0.975, 2), 4.303, 1e-3);
  EXPECT_NEAR(student_quantile(0.975, 9), 2.262, 1e-3);
  EXPECT_NEAR(student_quantile(0.9995, 20), 3.850, 1e-3);
}

/// The share of simulated comparisons with each trend, for a bench of five rounds on a machine with this drift.
std::map<Trend, double> simulate(double drift, int nights, double ratio) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must come again.
  std::normal_distribution<double> normal;
  const auto night = [&](double speed) {
    StepSeconds step;
    const double seconds = std::exp(drift * normal(random)) / speed;
    for (int round = 0; round < 5; ++round) step.round_medians.push_back(seconds * std::exp(drift * normal(random)));
    Reading reading = timing_noise(step, /*oversubscribed=*/false);
    reading.value = -std::log(median(step.round_medians));
    return reading;
  };
  std::map<Trend, double> shares;
  constexpr int tries = 1000;
  for (int i = 0; i < tries; ++i) {
    std::vector<Reading> baseline(nights);
    std::ranges::generate(baseline, [&] { return night(1); });
    const Reading last = night(ratio);
    shares[Baseline(baseline, last.assumed, {0.1, 10, true}).judge(last).trend] += 1.0 / tries;
  }
  return shares;
}

TEST(Noise, AQuietMachineShowsAChangeAndSaysSameWithoutOne) {
  EXPECT_GT(simulate(0.01, 1, 0.7)[Trend::Worse], 0.99);
  EXPECT_GT(simulate(0.01, 1, 1.4)[Trend::Better], 0.99);
  EXPECT_GT(simulate(0.01, 7, 0.85)[Trend::Worse], 0.99);
  EXPECT_GT(simulate(0.01, 7, 1)[Trend::Same], 0.99);
}

TEST(Noise, ANoisyMachineIsNeitherSlowerNorTheSame) {
  std::map<Trend, double> shares = simulate(0.15, 30, 1);
  EXPECT_LT(shares[Trend::Worse], 0.01);
  EXPECT_GT(shares[Trend::Noisy], 0.97);
  // In a few nights, such noise cannot always be told from bad nights, which must not widen it.
  EXPECT_LT(simulate(0.15, 7, 1)[Trend::Worse], 0.05);
}

TEST(Noise, AnExactFigureNeedsOnlyTheThreshold) {
  const auto trend = [](double bytes) {
    const std::array nights = {Reading{std::log(100)}};
    return Baseline(nights, 0, {0.1, 1000, false}).judge({std::log(bytes)}).trend;
  };
  EXPECT_EQ(trend(110), Trend::Same);
  EXPECT_EQ(trend(111), Trend::Worse);
  EXPECT_EQ(trend(89), Trend::Better);
}

/// Around these speeds, with a standard deviation of 4%.
std::vector<Reading> nights_at(const std::vector<std::pair<int, double>>& stretches, int seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> normal(0, 0.04);
  std::vector<Reading> nights;
  for (const auto& [count, speed] : stretches) {
    for (int i = 0; i < count; ++i) nights.push_back({std::log(speed) + normal(random), 0, 9e-4, std::ssize(nights)});
  }
  return nights;
}

TEST(Noise, SeveralNightsShowAStepThatOneDoesNot) {
  int alone = 0;
  int together = 0;
  for (int seed = 0; seed < 100; ++seed) {
    const std::vector<Reading> nights = nights_at({{20, 1}, {8, 0.84}}, seed);
    const auto is_worse = [&](size_t last) {
      return Baseline(Readings(nights).first(last), 9e-4, {0.1, 400, true}).judge(nights[last]).trend == Trend::Worse;
    };
    alone += static_cast<int>(is_worse(20));
    together += static_cast<int>(is_worse(27));
  }
  EXPECT_LT(alone, 50);
  EXPECT_GT(together, 2 * alone);
}

TEST(Noise, StepsAreFoundWhereTheyAreAndNotAtAccidents) {
  const std::vector<Reading> nights = nights_at({{40, 1}, {2, 0.4}, {30, 1}, {10, 0.7}, {50, 1.1}}, 1);
  const std::vector<Track::Step> steps = Baseline(nights, 9e-4, {0.1, 100, true}).steps();
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(std::pair(steps[0].night, steps[1].night), std::pair(72, 82));
  EXPECT_NEAR(steps[0].ratio, 0.7, 0.05);
}

}  // namespace
}  // namespace isograd
