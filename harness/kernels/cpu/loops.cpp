#include <cmath>

#include "harness/kernels/cpu/vectors.hpp"

namespace isograd::kernels::cpu {
namespace {

/// The loop is a copy, so that the compiler knows that no store changes it.
template <class L>
void run_rows(const L loop, Range rows) {
  const int64_t columns = loop.extent.columns;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if constexpr (Reduces<L>) {
      double sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t column = 0; column < columns; ++column) sum += loop.template term<1>(row, column);
      loop.sums[row] = static_cast<float>(sum);
    } else {
#pragma omp simd
      for (int64_t column = 0; column < columns; ++column) loop.template apply<1>(row, column);
    }
  }
}

/// In fp64, since one running sum over a wide row would lose more than LibTorch's cascade does.
template <class T>
double squares(const T* values, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += static_cast<double>(widen(values[i])) * widen(values[i]);
  return sum;
}

template <class T, class Output>
void normalise(const RmsNorm<T, Output> norm, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* x = norm.x.row(row);
    Output* output = norm.output.row(row);
    const double mean = squares(x, norm.width) / static_cast<double>(norm.width);
    const float scale = norm.inverse_std[row] = static_cast<float>(1 / std::sqrt(mean + norm.epsilon));
#pragma omp simd
    for (int64_t i = 0; i < norm.width; ++i) output[i] = narrow<Output>(widen(x[i]) * scale * widen(norm.weight[i]));
  }
}

template <bool Skips, class T>
void normalise_backward(const RmsNormBackward<T> norm, Range rows, float* of_weight) {
  std::fill_n(of_weight, norm.width, 0.0F);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* x = norm.x.row(row);
    T* gradient = norm.gradient.row(row);
    const float scale = norm.inverse_std[row];
    double along = 0;
#pragma omp simd reduction(+ : along)
    for (int64_t i = 0; i < norm.width; ++i) {
      const float product = widen(gradient[i]) * (widen(x[i]) * scale);
      of_weight[i] += product;
      along += product * widen(norm.weight[i]);
    }
    const auto mean = static_cast<float>(along / static_cast<double>(norm.width));
#pragma omp simd
    for (int64_t i = 0; i < norm.width; ++i) {
      const float of_x = (widen(gradient[i]) * widen(norm.weight[i]) - widen(x[i]) * scale * mean) * scale;
      gradient[i] = narrow<T>(Skips ? of_x + widen(norm.skip.row(row)[i]) : of_x);
    }
  }
}

}  // namespace

Vectors widest_vectors() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return Vectors::Avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Vectors::Avx2;
#endif
  return Vectors::Baseline;
}

void run(Vectors vectors, const Loop& loop, Range rows) {
  std::visit([&](const auto& one) { with_vectors(vectors, [&](auto /*width*/) { run_rows(one, rows); }); }, loop);
}

double sum_of_squares(Vectors vectors, const float* values, int64_t count) {
  double sum = 0;
  with_vectors(vectors, [&](auto /*width*/) { sum = squares(values, count); });
  return sum;
}

template <class T, class Output>
void RmsNorm<T, Output>::run(Vectors vectors, Range rows) const {
  with_vectors(vectors, [&](auto /*width*/) { normalise(*this, rows); });
}

template <class T>
void RmsNormBackward<T>::run(Vectors vectors, Range rows, float* of_weight) const {
  with_vectors(vectors, [&](auto /*width*/) {
    skip.data != nullptr ? normalise_backward<true>(*this, rows, of_weight)
                         : normalise_backward<false>(*this, rows, of_weight);
  });
}

template struct RmsNorm<float, float>;
template struct RmsNorm<float, Bf16>;
template struct RmsNorm<Bf16, float>;
template struct RmsNorm<Bf16, Bf16>;
template struct RmsNormBackward<float>;
template struct RmsNormBackward<Bf16>;

}  // namespace isograd::kernels::cpu
