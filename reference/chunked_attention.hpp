#pragma once

#include <ATen/ATen.h>

namespace isograd::reference {

/// Causal attention on [rows, heads, seq_len, head_dim], where k and v may have fewer heads. A query sees the keys from
/// its entry of `starts`, [rows, seq_len], on. It holds the scores of `queries` queries at a time, and its backward
/// computes them again.
at::Tensor chunked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& starts,
                             int64_t queries);

}  // namespace isograd::reference
