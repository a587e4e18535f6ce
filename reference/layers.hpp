#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "harness/plan/model.hpp"

// The arithmetic between the weights. The native engine shares it. Activations are [tokens, features].

namespace isograd::reference {

/// bf16 hardware multiplies exactly, sums in fp32 and rounds once. On a CPU that lacks it, LibTorch's fallback is up
/// to 60 times slower than doing the same through fp32.
bool multiplies_through_fp32(const at::Tensor& factor);

/// a · b, in their dtype.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b);

/// x · weightᵀ + bias, in x's dtype. The bias may be undefined.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

/// [seq_len, 1, head_dim / 2], in fp64. Their cos and sin are multiplied by `dims.rope.gain`.
at::Tensor rope_angles(const ModelDims& dims, int64_t seq_len);

/// Over whole sequences, with as many key-value heads as `k` has.
at::Tensor causal_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                            int64_t head_dim);

/// What a segment computes between its input projections and its output projection: causal attention, SwiGLU or
/// GELU. It has no parameters, and works on any number of whole heads or of features.
class Core {
 public:
  Core(const ModelDims& dims, int64_t seq_len, const at::TensorOptions& master);

  at::Tensor operator()(SegmentKind kind, const std::vector<at::Tensor>& inputs) const;

  /// Attention in its two halves: RoPE, if the model has it, and the rest.
  at::Tensor rotate(const at::Tensor& x) const;
  at::Tensor attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const;

 private:
  at::Tensor heads_of(const at::Tensor& x) const {
    return x.view({x.size(0) / seq_len_, seq_len_, -1, dims_.head_dim()});
  }

  ModelDims dims_;
  int64_t seq_len_;
  at::Tensor cos_;  ///< [seq_len, 1, head_dim]
  at::Tensor sin_;  ///< The same, with the first half negated.
};

}  // namespace isograd::reference
