#include "harness/trace/sketch.hpp"

#include <gtest/gtest.h>

#include "harness/trace/pieces.hpp"

namespace isograd::trace {
namespace {

constexpr int64_t rows = 90;
constexpr int64_t columns = 70;
Region whole() { return {{0, 0}, {rows, columns}, {0, rows * columns}}; }

TEST(Sketch, ThePiecesOfAnyLayoutAddUp) {
  at::manual_seed(0);
  const at::Tensor matrix = at::randn({rows, columns}, at::kDouble);
  const Sketcher sketcher(3, "w", {rows, columns});
  const Sketcher::Sample all = sketcher.sample(whole());
  ASSERT_EQ(all.offsets.numel(), 25);
  EXPECT_TRUE(all.offsets.floor_divide(sample_stride).equal(at::arange(25)));

  at::Tensor sum = at::zeros({sketch_size, sketch_size}, at::kDouble);
  at::Tensor sample = at::zeros({25}, at::kDouble);
  for (int tp = 0; tp < 3; ++tp) {
    const Range own = Range{0, columns}.part(tp, 3);
    for (int shard = 0; shard < 7; ++shard) {
      const Region region{{0, own.begin}, {rows, own.size()}, Range{0, rows * own.size()}.part(shard, 7)};
      const at::Tensor values = extract(matrix, region);
      sum += sketcher.sketch(values, region);
      const auto [stretches, offsets] = sketcher.sample(region);
      sample.index_add_(0, stretches, values.index_select(0, offsets));
    }
  }
  EXPECT_TRUE(sum.allclose(sketcher.sketch(matrix.flatten(), whole()), 0, 1e-11));
  EXPECT_TRUE(sample.equal(matrix.flatten().index_select(0, all.offsets)));
}

TEST(Sketch, ItsNormIsWithinTwiceOfEveryKindOfError) {
  at::manual_seed(0);
  const auto unit = [](int64_t size, int64_t index) { return at::arange(size).eq(index).to(at::kDouble); };
  for (int seed = 0; seed < 200; ++seed) {
    const Sketcher sketcher(seed, "w", {rows, columns});
    const at::Tensor down = at::randn({rows}, at::kDouble);
    const at::Tensor across = at::randn({columns}, at::kDouble);
    for (const at::Tensor& error :
         {at::randn({rows, columns}, at::kDouble), at::outer(down, across), at::outer(unit(rows, 5), across),
          at::outer(down, unit(columns, 9)), at::outer(unit(rows, 5) - unit(rows, 6), unit(columns, 9)),
          at::ones({rows, columns}, at::kDouble)}) {
      const double ratio =
          (sketcher.sketch(error.flatten(), whole()).norm() / error.norm()).item<double>() / sketch_size;
      EXPECT_GT(ratio, 0.5) << seed;
      EXPECT_LT(ratio, 2) << seed;
    }
  }
}

}  // namespace
}  // namespace isograd::trace
