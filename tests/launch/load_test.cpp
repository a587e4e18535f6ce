#include "harness/launch/load.hpp"

#include <gtest/gtest.h>

namespace isograd {
namespace {

/// Over ten seconds. The last three are in cores.
double taken(int cores, size_t ranks, double busy, double each, double isograd = 0) {
  return share_taken(std::vector<CoreUse>(ranks, {0, cores, cores, 10, 10, 10 * busy, 10 * each}), 1, isograd);
}

TEST(Load, IsWhatOtherWorkTakesOfTheCoresThatRanksWant) {
  EXPECT_NEAR(taken(2, 2, 2, 1), 0, 1e-9);
  EXPECT_NEAR(taken(2, 2, 2, 0.5), 0.5, 1e-9);
  EXPECT_NEAR(taken(2, 8, 2, 0.2), 0.2, 1e-9);
  EXPECT_NEAR(taken(2, 2, 2, 0.5, 1), 0, 1e-9);
  EXPECT_NEAR(taken(64, 8, 40, 1), 0, 1e-9);
}

}  // namespace
}  // namespace isograd
