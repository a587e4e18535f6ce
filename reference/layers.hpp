#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "harness/plan/model.hpp"

// The arithmetic between the weights. The native engine shares it. Activations are [tokens, features].

namespace isograd::reference {

/// 16-bit hardware multiplies exactly, sums in fp32 and rounds once. On a CPU that lacks it, LibTorch's fallback is up
/// to 60 times slower than doing the same through fp32.
bool multiplies_through_fp32(const at::Tensor& factor);

/// a · b, in their dtype.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b);

/// x · weightᵀ + bias, in x's dtype. The bias may be undefined.
at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

/// [seq_len, 1, head_dim / 2], in fp64. Their cos and sin are multiplied by `dims.rope.gain`.
at::Tensor rope_angles(const ModelDims& dims, int64_t seq_len);

/// A balancing loss is `balance` times the mean over layers of count · Σ share · mean probability, where an expert's
/// share is the part of the tokens that have chosen it. This is its gradient for one token's probabilities, over
/// `shares` and times the number of tokens.
inline double balance_slope(const Architecture& model) {
  const ExpertDims& experts = model.dims.experts;
  return experts.balance * static_cast<double>(experts.count) / static_cast<double>(model.expert_layers());
}

/// Each token's experts, [tokens, top_k].
at::Tensor choose_experts(const ModelDims& dims, const at::Tensor& logits, int layer, int step);
/// The weights of those experts.
at::Tensor expert_weights(const ModelDims& dims, const at::Tensor& logits, const at::Tensor& chosen);

/// Over whole sequences, with as many key-value heads as `k` has. With `starts`, [rows, seq_len], a query sees only the
/// keys from its entry on.
at::Tensor causal_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                            int64_t head_dim, const at::Tensor& starts = {});

/// What a segment computes between its input projections and its output projection, beside attention. It has no
/// parameters, and works on any number of whole heads or of features.
class Core {
 public:
  Core(const ModelDims& dims, int64_t seq_len, const at::TensorOptions& master);

  /// SwiGLU of two inputs, or GELU of one.
  static at::Tensor activate(const std::vector<at::Tensor>& inputs);

  /// RoPE, if the model has it, for tokens at these positions.
  at::Tensor rotate(const at::Tensor& x, const at::Tensor& positions) const;

 private:
  ModelDims dims_;
  at::Tensor cos_;  ///< [seq_len, 1, head_dim]
  at::Tensor sin_;  ///< The same, with the first half negated.
};

}  // namespace isograd::reference
