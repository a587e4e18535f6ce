#pragma once

#include <ATen/ATen.h>

#include "harness/support/hash.hpp"
#include "harness/trace/manifest.hpp"

// What stands in for a gradient that is too large to write. docs/trace.md defines it.

namespace isograd::trace {

/// A sketch is this many rows and columns. Its norm, over this number, estimates the matrix's.
constexpr int64_t sketch_size = 64;
/// The sample has one element of each stretch of this many in the flattened matrix.
constexpr int64_t sample_stride = 256;

/// The signs and the sample of one matrix. Both depend only on the seed, the name and the global position, so the
/// pieces' sketches add up to the matrix's, under any layout.
class Sketcher {
 public:
  Sketcher(uint64_t seed, const std::string& name, Shape shape);

  /// L'GR in fp64, on the values' device, where G is zero outside the region.
  at::Tensor sketch(const at::Tensor& values, const Region& region) const;

  struct Sample {
    at::Tensor stretches;  ///< Indices into the whole matrix's sample.
    at::Tensor offsets;    ///< Indices into the region's values.
  };
  Sample sample(const Region& region) const;

 private:
  Shape shape_;
  RandomStream rows_;
  RandomStream picks_;
  at::Tensor column_signs_;
};

/// In fp64, with no copy of the whole.
double sum_of_squares(const at::Tensor& values);

}  // namespace isograd::trace
