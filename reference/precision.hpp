#pragma once

#include <ATen/ATen.h>

#include "harness/plan/workload.hpp"

namespace isograd::reference {

/// The casting policy. Matrix products and attention run in `working`; everything else in `master`.
struct Dtypes {
  at::ScalarType master;
  at::ScalarType working;
};

inline Dtypes dtypes_of(Precision precision) {
  if (precision == Precision::Fp64) return {at::kDouble, at::kDouble};
  if (precision == Precision::Fp16) return {at::kFloat, at::kHalf};
  return {at::kFloat, works_in_bf16(precision) ? at::kBFloat16 : at::kFloat};
}

/// Asks LibTorch for full-precision products and, if `deterministic`, for kernels that repeat bit for bit.
void configure_kernels(bool deterministic);

}  // namespace isograd::reference
