#pragma once

#include "harness/kernels/arithmetic.hpp"
#include "harness/support/range.hpp"

// The CPU's loops, over raw memory. Each call does a part of the work on the calling thread, and no result depends on
// how the work is cut into parts. `T` is float or Bf16.

namespace isograd::kernels::cpu {

enum class Vectors { Baseline, Avx2, Avx512 };

Vectors widest_vectors();

void run(Vectors vectors, const Loop& loop, Range rows);

/// In fp64.
double sum_of_squares(Vectors vectors, const float* values, int64_t count);

template <class T, class Output>
struct RmsNorm {
  int64_t width;
  Matrix<T> x;
  const T* weight;
  float epsilon;
  Matrix<Output> output;
  float* inverse_std;

  void run(Vectors vectors, Range rows) const;
};

template <class T>
struct RmsNormBackward {
  int64_t width;
  Matrix<T> x;
  const T* weight;
  const float* inverse_std;
  Matrix<T> gradient;  ///< Replaced by that of `x`, plus `skip`.
  Matrix<T> skip;      ///< Its data may be null.

  /// `of_weight` is set to these rows' share of the weight's gradient.
  void run(Vectors vectors, Range rows, float* of_weight) const;
};

/// Causal, grouped-query attention. Matrices are [tokens, heads × head_dim]. A *group* is one key-value head of one
/// sequence, with the query heads that read it.
template <class T>
struct Attention {
  int64_t seq_len, heads, kv_heads, head_dim;
  Matrix<T> q, k, v;

  void forward(Vectors vectors, Range groups, Matrix<T> output) const;
  /// Replaces q, k and v by their gradients, from the output's.
  void backward(Vectors vectors, Range groups, Matrix<T> gradient) const;
};

/// Attention to one part of the keys, as Kernels::attend has it. `inputs.seq_len` is the part's length.
struct AttentionPart {
  Attention<float> inputs;
  const int32_t* visible;
  Matrix<float> largest, sums;

  struct Backward {
    Matrix<float> gradient, means, of_q, of_k, of_v;
  };

  void forward(Vectors vectors, Range groups, Matrix<float> output) const;
  void backward(Vectors vectors, Range groups, const Backward& tensors) const;
};

}  // namespace isograd::kernels::cpu
