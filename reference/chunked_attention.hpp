#pragma once

#include <ATen/ATen.h>

namespace isograd::reference {

/// Causal attention on [rows, heads, seq_len, head_dim], where k and v may have fewer heads. It holds the scores of
/// `queries` queries at a time, and its backward computes them again.
at::Tensor chunked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t queries);

}  // namespace isograd::reference
