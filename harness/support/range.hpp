#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace isograd {

/// Half-open.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Range&) const = default;

  /// Part `index` of `parts`. Sizes differ by one at most, and the larger parts come first.
  Range part(int64_t index, int64_t parts) const {
    const auto start = [&](int64_t i) { return begin + i * (size() / parts) + std::min(i, size() % parts); };
    return {start(index), start(index + 1)};
  }

  /// Of size zero if there is none.
  Range overlap(const Range& other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max(first, std::min(end, other.end))};
  }
};

using Shape = std::vector<int64_t>;

inline int64_t elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

inline int64_t round_up(int64_t value, int64_t multiple) { return (value + multiple - 1) / multiple * multiple; }

/// A rectangular block of a tensor.
struct Box {
  Shape offset;
  Shape extent;

  static Box whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }
};

}  // namespace isograd
