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
    CaseResult result;
    std::vector<double>& rounds = result.verdict.metrics.step_seconds.emplace().round_medians;
    const double seconds = std::exp(drift * normal(random)) / speed;
    for (int round = 0; round < 5; ++round) rounds.push_back(seconds * std::exp(drift * normal(random)));
    return timed_reading(1 / median(rounds), result);
  };
  std::map<Trend, double> shares;
  constexpr int tries = 1000;
  for (int i = 0; i < tries; ++i) {
    std::vector<Reading> baseline(nights);
    std::ranges::generate(baseline, [&] { return night(1); });
    shares[judge_change(baseline, night(ratio), {0.1, 10, true}).trend] += 1.0 / tries;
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
  std::map<Trend, double> shares = simulate(0.15, 7, 1);
  EXPECT_LT(shares[Trend::Worse], 0.01);
  EXPECT_GT(shares[Trend::Noisy], 0.97);
}

TEST(Noise, AnExactFigureNeedsOnlyTheThreshold) {
  const auto trend = [](double bytes) {
    return judge_change({exact_reading(100)}, exact_reading(bytes), {0.1, 1000, false}).trend;
  };
  EXPECT_EQ(trend(110), Trend::Same);
  EXPECT_EQ(trend(111), Trend::Worse);
  EXPECT_EQ(trend(89), Trend::Better);
}

}  // namespace
}  // namespace isograd
