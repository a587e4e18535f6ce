#pragma once

#include <ATen/ATen.h>

namespace isograd::reference {

/// Weights and activations have three bits of mantissa. Gradients have two, and a wider range.
constexpr at::ScalarType fp8_forward = at::kFloat8_e4m3fn;
constexpr at::ScalarType fp8_backward = at::kFloat8_e5m2;

constexpr double largest_of(at::ScalarType fp8) { return fp8 == fp8_forward ? 448 : 57344; }

/// A tensor in fp8, which stands for `values / scale`.
struct Quantised {
  at::Tensor values;
  at::Tensor scale;  ///< An fp32 scalar.

  Quantised t() const { return {values.t(), scale}; }
  at::Tensor real(at::ScalarType dtype) const { return values.to(dtype).div_(scale); }
};

/// What makes these largest magnitudes the type's largest number.
inline at::Tensor scale_for(const at::Tensor& largest, at::ScalarType fp8) {
  return (largest_of(fp8) / largest.to(at::kDouble).clamp_min(1e-12)).to(at::kFloat);
}

inline Quantised quantise(const at::Tensor& x, at::ScalarType fp8, const at::Tensor& scale) {
  return {(x.to(at::kFloat) * scale).clamp_(-largest_of(fp8), largest_of(fp8)).to(fp8), scale};
}

/// With one scale for all of it.
inline Quantised quantise(const at::Tensor& x, at::ScalarType fp8) {
  return quantise(x, fp8, scale_for(x.numel() > 0 ? x.abs().max().to(at::kFloat) : x.new_zeros({}), fp8));
}

}  // namespace isograd::reference
