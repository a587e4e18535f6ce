#include "harness/judge/tolerance.hpp"

#include <gtest/gtest.h>

namespace isograd::judge {
namespace {

/// Tensors of norm 1, named by their place, with these errors of one rerun.
Gaps gaps_with(const std::vector<double>& errors) {
  Gaps gaps;
  for (const double error : errors) {
    const std::string name = std::to_string(gaps.size());
    gaps[name] = {.size = 100, .oracle_squares = 1, .oracle_largest = 0.5, .reruns = {{error * error, error / 2}}};
  }
  return gaps;
}

TEST(Tolerance, ALuckyYardstickOfATrainedModelIsRaisedToTheMedianForAVectorAndToHalfOfItForAMatrix) {
  // The last three are all rounding, as a key's bias is.
  const Gaps gaps = gaps_with({1e-8, 3e-6, 4e-6, 5e-6, 9e-6, 2, 3, 4});
  GradientTolerances::Rounding rounding{.to_yardstick = 1, .floor = 0, .master_eps = fp32_eps};
  EXPECT_DOUBLE_EQ(GradientTolerances(gaps, rounding).tensors.at("0").l2, k * 1e-8);
  rounding.trained_width = 10;
  const GradientTolerances raised(gaps, rounding);
  EXPECT_DOUBLE_EQ(raised.tensors.at("0").l2, k * 2e-6);
  EXPECT_DOUBLE_EQ(raised.tensors.at("0").element, k * 1e-6);
  EXPECT_DOUBLE_EQ(raised.tensors.at("1").l2, k * 3e-6);
  rounding.trained_width = 100;
  EXPECT_DOUBLE_EQ(GradientTolerances(gaps, rounding).tensors.at("0").l2, k * 4e-6);
}

TEST(Tolerance, AnOutlierOfATrainedModelMayBeOffByTheSameShareAsItsTensor) {
  Gaps gaps = gaps_with({4e-6});
  gaps.at("0").reruns[0].element = 1e-7;
  GradientTolerances::Rounding rounding{.to_yardstick = 1, .floor = 0, .master_eps = fp32_eps};
  EXPECT_DOUBLE_EQ(GradientTolerances(gaps, rounding).tensors.at("0").element, k * 1e-7);
  rounding.trained_width = 10;
  EXPECT_DOUBLE_EQ(GradientTolerances(gaps, rounding).tensors.at("0").element, k * 4e-6 * 0.5);
}

}  // namespace
}  // namespace isograd::judge
