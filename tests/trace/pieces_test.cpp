#include "harness/trace/pieces.hpp"

#include <gtest/gtest.h>

#include <random>

namespace isograd::trace {
namespace {

TEST(Pieces, ARegionIsARangeOfAFlattenedBlock) {
  // NOLINTNEXTLINE(bugprone-random-generator-seed): seeded, so that a failure repeats.
  std::mt19937 random(1);
  const auto between = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution<int64_t>(least, most)(random);
  };
  for (int trial = 0; trial < 300; ++trial) {
    Shape shape(between(1, 4));
    for (int64_t& size : shape) size = between(1, 5);
    const at::Tensor whole = at::arange(elements(shape), at::kDouble).view(shape);
    at::Tensor block = whole;
    Region region;
    for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
      region.offset.push_back(between(0, shape[dim] - 1));
      region.extent.push_back(between(1, shape[dim] - region.offset.back()));
      block = block.narrow(dim, region.offset.back(), region.extent.back());
    }
    region.range.begin = between(0, block.numel());
    region.range.end = between(region.range.begin, block.numel());
    EXPECT_TRUE(extract(whole, region).equal(block.flatten().narrow(0, region.range.begin, region.range.size())))
        << "trial " << trial;
    // Each value is its own place in the flattened tensor.
    const at::Tensor values = extract(whole, region);
    const int64_t first = between(0, whole.numel());
    const Range span{first, between(first, whole.numel())};
    EXPECT_TRUE(extract(whole.flatten().narrow(0, first, span.size()), clip(region, shape, span), shape, first)
                    .equal(values.masked_select(values.ge(span.begin) & values.lt(span.end))))
        << "trial " << trial;
  }
}

TEST(Pieces, TheDigestIsZlibsCrc32) { EXPECT_EQ(digest(at::arange('1', '9' + 1, at::kByte)), 0xcbf43926); }

}  // namespace
}  // namespace isograd::trace
