#include "harness/parallel/cpu_loops.hpp"

#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

// One build must run on any x86-64 machine, so the loader picks the version.
#ifdef __x86_64__
#define ISOGRAD_VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define ISOGRAD_VECTORISED
#endif

namespace isograd::cpu {
namespace {

/// The library's exp would be a call for each element. This is 2^n times a Taylor series, to about one rounding.
[[gnu::always_inline]] inline float sigmoid(float x) {
  // Written so that a NaN stays one.
  const float above = x < -87.0F ? -87.0F : x;
  const float t = above > 87.0F ? -87.0F : -above;
  constexpr float rounder = 0x1.8p23F;
  const float shifted = t * std::numbers::log2e_v<float> + rounder;
  const float n = shifted - rounder;
  // ln 2 in two parts, of which the first times n is exact.
  constexpr float ln2_high = 0x1.62ep-1F;
  const float r = (t - n * ln2_high) - n * static_cast<float>(std::numbers::ln2 - ln2_high);
  const float tail =
      1 / 2.0F + r * (1 / 6.0F + r * (1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F + r * (1 / 5040.0F)))));
  const auto power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127U) << 23U);
  return 1 / (1 + (1 + (r + r * r * tail)) * power);
}

}  // namespace

ISOGRAD_VECTORISED void rms_norm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width,
                                 float* output, float* inverse_std) {
  for (int64_t row = 0; row < rows; ++row, x += width, output += width) {
    // In fp64, since one running sum over a wide row would lose more than LibTorch's cascade does.
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
    const float scale = inverse_std[row] =
        static_cast<float>(1 / std::sqrt(squares / static_cast<double>(width) + epsilon));
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) output[i] = x[i] * scale * weight[i];
  }
}

ISOGRAD_VECTORISED void rms_norm_backward(float* gradient, const float* x, const float* weight,
                                          const float* inverse_std, int64_t rows, int64_t width, float* of_weight) {
  std::vector<double> column_sums(width);
  double* sums = column_sums.data();
  for (int64_t row = 0; row < rows; ++row, x += width, gradient += width) {
    const float scale = inverse_std[row];
    double along = 0;
#pragma omp simd reduction(+ : along)
    for (int64_t i = 0; i < width; ++i) {
      const float product = gradient[i] * (x[i] * scale);
      sums[i] += product;
      along += product * weight[i];
    }
    const auto mean = static_cast<float>(along / static_cast<double>(width));
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) gradient[i] = (gradient[i] * weight[i] - x[i] * scale * mean) * scale;
  }
  for (int64_t i = 0; i < width && of_weight != nullptr; ++i) of_weight[i] += static_cast<float>(sums[i]);
}

ISOGRAD_VECTORISED void swiglu(const float* gate, const float* up, int64_t count, float* hidden) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) hidden[i] = gate[i] * sigmoid(gate[i]) * up[i];
}

ISOGRAD_VECTORISED void swiglu_backward(float* gate, float* up, float* gradient, int64_t count) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const float open = sigmoid(gate[i]);
    const float active = gate[i] * open;
    const float hidden = active * up[i];
    gate[i] = gradient[i] * up[i] * (open + active * (1 - open));
    up[i] = gradient[i] * active;
    gradient[i] = hidden;
  }
}

ISOGRAD_VECTORISED void rotate(float* x, const float* cos, const float* sin, float direction, int64_t rows,
                               int64_t seq_len, int64_t heads, int64_t half) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t table = row % seq_len * half;
    for (int64_t head = 0; head < heads; ++head, x += 2 * half) {
#pragma omp simd
      for (int64_t i = 0; i < half; ++i) {
        const float first = x[i];
        const float turn = direction * sin[table + i];
        x[i] = first * cos[table + i] - x[half + i] * turn;
        x[half + i] = x[half + i] * cos[table + i] + first * turn;
      }
    }
  }
}

}  // namespace isograd::cpu
