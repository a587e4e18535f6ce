#include "harness/support/statistics.hpp"

#include <cmath>
#include <numbers>

namespace isograd {
namespace {

/// The chance that |t| is below sqrt(degrees) * tan(angle). For whole degrees it is a finite series.
double within(double angle, int degrees) {
  const double cosine = std::cos(angle);
  double term = degrees % 2 == 1 ? cosine : 1;
  double sum = 0;
  for (int power = degrees % 2; power <= degrees - 2; power += 2) {
    sum += term;
    term *= cosine * cosine * (power + 1) / (power + 2);
  }
  return degrees % 2 == 1 ? (angle + std::sin(angle) * sum) * 2 / std::numbers::pi : std::sin(angle) * sum;
}

}  // namespace

double student_quantile(double probability, int degrees) {
  double low = 0;
  double high = std::numbers::pi / 2;
  for (int halving = 0; halving < 50; ++halving) {
    const double middle = (low + high) / 2;
    (within(middle, degrees) < 2 * probability - 1 ? low : high) = middle;
  }
  return std::sqrt(degrees) * std::tan(low);
}

}  // namespace isograd
