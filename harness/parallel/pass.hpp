#pragma once

#include <ATen/ATen.h>

#include "harness/support/range.hpp"

namespace isograd {

/// Which tokens the rows of a tensor belong to.
struct TokenIds {
  int pass;
  at::Tensor ids;  ///< In the flattened global batch. On the device, like all of a pass's tensors.
};

/// This rank's part of one micro-batch of one step. Its tensors have a row for each token.
struct Pass {
  int step;
  Range whole_rows;  ///< Their tokens in the flattened global batch, with those of the other cp ranks.
  TokenIds tokens;
  at::Tensor inputs;
  at::Tensor targets;
  at::Tensor positions;
  /// RoPE's, [tokens, head_dim / 2], or those of one row if all rows have the same. Undefined without RoPE.
  at::Tensor cos;
  at::Tensor sin;
  std::vector<at::Tensor>
      visible;  ///< For each turn of attention, the keys that a query sees. Empty if it is plainly causal.
  int64_t loss_tokens;
  double loss_weight;  ///< Of a token, with the loss scale.
  double emphasis;     ///< The same, times the global batch's count of those tokens.

  int64_t size() const { return inputs.size(0); }
};

}  // namespace isograd
