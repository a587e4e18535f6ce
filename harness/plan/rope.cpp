#include "harness/plan/rope.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace isograd {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;

/// YaRN blends by the pair's index, between the pairs that make the fast and the slow number of turns.
double yarn_share(const RopeSettings& rope, double pair, double width) {
  const auto pair_with = [&](double turns) {
    return width / 2 * std::log(rope.trained_positions / (turns * full_turn)) / std::log(rope.theta);
  };
  const double fast = pair_with(rope.fast_turns);
  const double slow = pair_with(rope.slow_turns);
  const double first = std::max(rope.whole_pairs ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.whole_pairs ? std::ceil(slow) : slow, width - 1);
  return (pair - first) / (last == first ? 0.001 : last - first);
}

}  // namespace

std::vector<double> RopeSettings::frequencies(int64_t head_dim, int64_t seq_len) const {
  const auto width = static_cast<double>(head_dim);
  double base = theta;
  if (const double stretch = static_cast<double>(seq_len) / trained_positions; scaling == "dynamic" && stretch > 1)
    base *= std::pow(1 + factor * (stretch - 1), width / (width - 2));
  std::vector<double> result;
  for (int64_t pair = 0; pair < head_dim / 2; ++pair) {
    const double plain = std::pow(base, -2 * static_cast<double>(pair) / width);
    double slowed = scaling == "linear" ? 1 : 0;
    if (scaling == "llama3") slowed = (fast_turns - trained_positions * plain / full_turn) / (fast_turns - slow_turns);
    if (scaling == "yarn") slowed = yarn_share(*this, static_cast<double>(pair), width);
    result.push_back(std::lerp(plain, plain / factor, std::clamp(slowed, 0.0, 1.0)));
  }
  return result;
}

}  // namespace isograd
