#pragma once

#include "harness/support/range.hpp"

namespace isograd {

/// `span` in parts of `size`, and what is left over.
inline std::vector<Range> parts_of(Range span, int64_t size) {
  std::vector<Range> parts;
  for (int64_t start = span.begin; start < span.end; start += size)
    parts.push_back({start, std::min(start + size, span.end)});
  return parts;
}

/// Parts of a tensor that stay in the cache while elementwise work goes over them.
inline std::vector<Range> slices_of(Range span) { return parts_of(span, 1 << 17); }

}  // namespace isograd
