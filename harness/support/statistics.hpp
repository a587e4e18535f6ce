#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace isograd {

/// Interpolates between neighbours. `values` must not be empty.
inline double quantile(std::vector<double> values, double q) {
  std::ranges::sort(values);
  const double position = q * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(position);
  const size_t above = std::min(below + 1, values.size() - 1);
  return values[below] + (values[above] - values[below]) * (position - static_cast<double>(below));
}

inline double median(std::vector<double> values) { return quantile(std::move(values), 0.5); }

inline double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

/// The value that Student's t stays below with this probability, which is over a half.
double student_quantile(double probability, int degrees);

}  // namespace isograd
