#include "harness/trace/sketch.hpp"

#include "harness/trace/pieces.hpp"

namespace isograd::trace {
namespace {

/// How many elements are widened to fp64 at once.
int64_t slice_size(const at::Tensor& values) { return values.is_cpu() ? 1 << 18 : 1 << 24; }

/// [indices, sketch_size]: a hash's bits, from the lowest, with 1 for a minus.
at::Tensor signs(const RandomStream& random, Range indices) {
  at::Tensor result = at::empty({indices.size(), sketch_size}, at::kDouble);
  auto* out = result.data_ptr<double>();
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    const uint64_t bits = random.bits(index);
    for (uint64_t bit = 0; bit < sketch_size; ++bit) *out++ = 1 - 2 * static_cast<double>((bits >> bit) & 1U);
  }
  return result;
}

}  // namespace

Sketcher::Sketcher(uint64_t seed, const std::string& name, Shape shape)
    : shape_(std::move(shape)),
      rows_(seed, "sketch/rows/" + name),
      picks_(seed, "sketch/sample/" + name),
      column_signs_(signs({seed, "sketch/columns/" + name}, {0, shape_.at(1)})) {}

at::Tensor Sketcher::sketch(const at::Tensor& values, const Region& region) const {
  const at::TensorOptions wide = values.options().dtype(at::kDouble);
  const int64_t width = region.extent[1];
  const at::Tensor right = column_signs_.narrow(0, region.offset[1], width).to(values.device());
  at::Tensor sum = at::zeros({sketch_size, sketch_size}, wide);
  const Range& range = region.range;
  for (int64_t start = range.begin; start < range.end;) {
    // Whole rows, but for the first and the last, where a flat shard may start and end.
    const int64_t column = start % width;
    const int64_t columns = std::min(width - column, range.end - start);
    const int64_t rows = columns < width ? 1 : std::min(range.end - start, slice_size(values) + width) / width;
    const at::Tensor block = values.narrow(0, start - range.begin, rows * columns).view({rows, columns}).to(wide);
    const int64_t row = region.offset[0] + start / width;
    sum.addmm_(signs(rows_, {row, row + rows}).to(values.device()).t(), block.mm(right.narrow(0, column, columns)));
    start += rows * columns;
  }
  return sum;
}

Sketcher::Sample Sketcher::sample(const Region& region) const {
  std::vector<int64_t> stretches;
  std::vector<int64_t> offsets;
  int64_t before = 0;
  for (const Range& run : runs_of(region, shape_)) {
    for (int64_t stretch = run.begin / sample_stride; stretch * sample_stride < run.end; ++stretch) {
      const int64_t start = stretch * sample_stride;
      const int64_t position = start + picks_.below(stretch, std::min(sample_stride, elements(shape_) - start));
      if (position < run.begin || position >= run.end) continue;
      stretches.push_back(stretch);
      offsets.push_back(before + position - run.begin);
    }
    before += run.size();
  }
  return {at::tensor(stretches, at::kLong), at::tensor(offsets, at::kLong)};
}

double sum_of_squares(const at::Tensor& values) {
  std::vector<at::Tensor> sums;
  for (const at::Tensor& slice : values.reshape({-1}).split(slice_size(values)))
    sums.push_back(slice.to(at::kDouble).square().sum());
  return at::stack(sums).sum().item<double>();
}

}  // namespace isograd::trace
