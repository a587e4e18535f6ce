#pragma once

#include <cstdint>
#include <cstring>
#include <numbers>
#include <variant>

#include "harness/support/hash.hpp"

// The arithmetic of the kernels that CPUs and GPUs share. A *loop* is a struct with its operands, its extent, and
// what it does to N neighbouring columns of one row. A CPU takes one column at a time and lets the compiler vectorise;
// a CUDA thread takes a pack of them. All arithmetic is in fp32, and a result is rounded once, when it is stored.

#ifdef __CUDACC__
#define ISOGRAD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define ISOGRAD_HOST_DEVICE [[gnu::always_inline]] inline
#endif

namespace isograd::kernels {

enum class Bf16 : uint16_t {};

template <class To, class From>
ISOGRAD_HOST_DEVICE To from_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

ISOGRAD_HOST_DEVICE float widen(float value) { return value; }
ISOGRAD_HOST_DEVICE float widen(Bf16 value) { return from_bits<float>(static_cast<uint32_t>(value) << 16U); }

template <class T>
ISOGRAD_HOST_DEVICE T narrow(float value) {
  return static_cast<T>(value);
}

/// To the nearest, and to even on a tie.
template <>
ISOGRAD_HOST_DEVICE Bf16 narrow<Bf16>(float value) {
  const auto bits = from_bits<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<Bf16>(is_nan ? 0x7fc0U : (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
}

/// 2^n times a Taylor series, to about one rounding; a CPU's library would take a call for each element. It gives 0
/// below -87, and stops rising at 87. A NaN stays one.
ISOGRAD_HOST_DEVICE float exponential(float x) {
  const float t = x > 87.0F ? 87.0F : x;
  constexpr float rounder = 0x1.8p23F;
  constexpr float log2e = std::numbers::log2e_v<float>;
  const float shifted = t * log2e + rounder;
  const float n = shifted - rounder;
  // ln 2 in two parts, of which the first times n is exact.
  constexpr float ln2_high = 0x1.62ep-1F;
  constexpr auto ln2_low = static_cast<float>(std::numbers::ln2 - ln2_high);
  const float r = (t - n * ln2_high) - n * ln2_low;
  const float tail =
      1 / 2.0F + r * (1 / 6.0F + r * (1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F + r * (1 / 5040.0F)))));
  const auto power = from_bits<float>((from_bits<uint32_t>(shifted) + 127U) << 23U);
  const float result = (1 + (r + r * r * tail)) * power;
  return x < -87.0F ? 0 : result;
}

ISOGRAD_HOST_DEVICE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

/// N values that a GPU moves with the widest loads and stores that it has, which are of 16 bytes.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  ISOGRAD_HOST_DEVICE T& operator[](int i) { return values[i]; }
  ISOGRAD_HOST_DEVICE const T& operator[](int i) const { return values[i]; }
};

constexpr int pack_size = 8;

template <class T, int N>
ISOGRAD_HOST_DEVICE void store_pack(Pack<T, N>* place, const Pack<T, N>& pack) {
#ifdef __CUDA_ARCH__
  // nvcc splits a plain assignment into stores of single values.
  if constexpr (sizeof pack % sizeof(uint4) == 0) {
    const auto words = from_bits<Pack<uint4, sizeof pack / sizeof(uint4)>>(pack);
    for (int i = 0; i < sizeof pack / sizeof(uint4); ++i) __stwb(reinterpret_cast<uint4*>(place) + i, words[i]);
    return;
  }
#endif
  *place = pack;
}

/// Each row is contiguous, but rows may lie further apart than their length.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  ISOGRAD_HOST_DEVICE T* row(int64_t index) const { return data + index * stride; }

  template <int N>
  ISOGRAD_HOST_DEVICE Pack<float, N> load(int64_t row, int64_t column) const {
    const T* first = this->row(row) + column;
    Pack<float, N> wide;
    if constexpr (N == 1) {
      wide[0] = widen(*first);
    } else {
      const Pack<T, N> stored = *reinterpret_cast<const Pack<T, N>*>(first);
      for (int i = 0; i < N; ++i) wide[i] = widen(stored[i]);
    }
    return wide;
  }

  template <int N>
  ISOGRAD_HOST_DEVICE void store(int64_t row, int64_t column, const Pack<float, N>& wide) const {
    T* first = this->row(row) + column;
    if constexpr (N == 1) {
      *first = narrow<T>(wide[0]);
    } else {
      Pack<T, N> stored;
      for (int i = 0; i < N; ++i) stored[i] = narrow<T>(wide[i]);
      store_pack(reinterpret_cast<Pack<T, N>*>(first), stored);
    }
  }

  /// Whether every row starts where a pack may.
  bool aligned() const {
    return reinterpret_cast<uintptr_t>(data) % alignof(Pack<T, pack_size>) == 0 && stride % pack_size == 0;
  }
};

struct Extent {
  int64_t rows;
  int64_t columns;
};

template <class T>
struct Swiglu {
  Extent extent;
  Matrix<T> gate, up, hidden;

  template <int N>
  ISOGRAD_HOST_DEVICE void apply(int64_t row, int64_t column) const {
    const auto g = gate.template load<N>(row, column);
    auto u = up.template load<N>(row, column);
    for (int i = 0; i < N; ++i) u[i] *= g[i] * sigmoid(g[i]);
    hidden.store(row, column, u);
  }

  bool aligned() const { return gate.aligned() && up.aligned() && hidden.aligned(); }
};

/// Replaces `gate` and `up` by their gradients, and `gradient` by what Swiglu gave.
template <class T>
struct SwigluBackward {
  Extent extent;
  Matrix<T> gate, up, gradient;

  template <int N>
  ISOGRAD_HOST_DEVICE void apply(int64_t row, int64_t column) const {
    auto g = gate.template load<N>(row, column);
    auto u = up.template load<N>(row, column);
    auto d = gradient.template load<N>(row, column);
    for (int i = 0; i < N; ++i) {
      const float open = sigmoid(g[i]);
      const float active = g[i] * open;
      const float hidden = active * u[i];
      g[i] = d[i] * u[i] * (open + active * (1 - open));
      u[i] = d[i] * active;
      d[i] = hidden;
    }
    gate.store(row, column, g);
    up.store(row, column, u);
    gradient.store(row, column, d);
  }

  bool aligned() const { return gate.aligned() && up.aligned() && gradient.aligned(); }
};

/// RoPE. A row of the extent is one head of one token, and a column is a feature of the head's first half, which
/// turns with the same feature of the second. `from` may be `to`.
template <class T>
struct Rotate {
  Extent extent;
  Matrix<T> from, to;      ///< [tokens, heads × head_dim]
  Matrix<float> cos, sin;  ///< [seq_len, head_dim / 2]
  float direction;
  uint32_t heads;  // Division is several times quicker in 32 bits.
  uint32_t seq_len;

  template <int N>
  ISOGRAD_HOST_DEVICE void apply(int64_t row, int64_t column) const {
    const uint32_t token = static_cast<uint32_t>(row) / heads;
    const int64_t feature = (row - int64_t{token} * heads) * 2 * extent.columns + column;
    auto first = from.template load<N>(token, feature);
    auto second = from.template load<N>(token, feature + extent.columns);
    const auto c = cos.template load<N>(token % seq_len, column);
    const auto s = sin.template load<N>(token % seq_len, column);
    for (int i = 0; i < N; ++i) {
      const float turn = direction * s[i];
      const float turned = first[i] * c[i] - second[i] * turn;
      second[i] = second[i] * c[i] + first[i] * turn;
      first[i] = turned;
    }
    to.store(token, feature, first);
    to.store(token, feature + extent.columns, second);
  }

  bool aligned() const { return from.aligned() && to.aligned() && cos.aligned() && sin.aligned(); }
};

/// The one loop that reduces: `sums[row]` is the sum of the row's terms, added in fp64.
template <class T>
struct SumExponentials {
  Extent extent;
  Matrix<T> logits;
  const float* largest;
  float* sums;

  template <int N>
  ISOGRAD_HOST_DEVICE float term(int64_t row, int64_t column) const {
    const auto x = logits.template load<N>(row, column);
    float sum = exponential(x[0] - largest[row]);
    for (int i = 1; i < N; ++i) sum += exponential(x[i] - largest[row]);
    return sum;
  }

  bool aligned() const { return logits.aligned(); }
};

/// Replaces logits by the gradient of cross-entropy: the softmax, less one at the target, times the token's weight.
template <class T>
struct LogitGradients {
  Extent extent;
  Matrix<T> logits;
  const float* largest;
  const float* sums;
  const float* weights;
  const int64_t* targets;  ///< As columns, so out of range if the target is another rank's.

  template <int N>
  ISOGRAD_HOST_DEVICE void apply(int64_t row, int64_t column) const {
    auto x = logits.template load<N>(row, column);
    const float weight = weights[row];
    const float scale = weight / sums[row];
    const int32_t target = static_cast<int32_t>(targets[row]) - static_cast<int32_t>(column);
    for (int i = 0; i < N; ++i) x[i] = exponential(x[i] - largest[row]) * scale - (i == target ? weight : 0);
    logits.store(row, column, x);
  }

  bool aligned() const { return logits.aligned(); }
};

/// A block of a mask whose every element is a hash of its global index.
struct DropoutMask {
  Extent extent;
  Matrix<uint8_t> keep;
  RandomStream random;
  int64_t first;  ///< The global index of the block's first element.
  int64_t width;  ///< Of the whole mask.
  float least;    ///< The least draw that keeps its value.

  template <int N>
  ISOGRAD_HOST_DEVICE void apply(int64_t row, int64_t column) const {
    Pack<float, N> kept;
    for (int i = 0; i < N; ++i) kept[i] = random.uniform(first + row * width + column + i) >= least ? 1 : 0;
    keep.store(row, column, kept);
  }

  bool aligned() const { return keep.aligned(); }
};

template <class L>
concept Reduces = requires(L loop) { loop.sums[0] = 0; };

using Loop = std::variant<Swiglu<float>, Swiglu<Bf16>, SwigluBackward<float>, SwigluBackward<Bf16>, Rotate<float>,
                          Rotate<Bf16>, SumExponentials<float>, SumExponentials<Bf16>, LogitGradients<float>,
                          LogitGradients<Bf16>, DropoutMask>;

}  // namespace isograd::kernels
