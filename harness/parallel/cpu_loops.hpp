#pragma once

#include <cstdint>

// Llama's elementwise work in fp32, each in one pass over memory. Arrays are contiguous, and do not overlap.
namespace isograd::cpu {

void rms_norm(const float* x, const float* weight, float epsilon, int64_t rows, int64_t width, float* output,
              float* inverse_std);
/// Replaces `gradient` by the input's, and adds the weight's to `of_weight` unless that is null.
void rms_norm_backward(float* gradient, const float* x, const float* weight, const float* inverse_std, int64_t rows,
                       int64_t width, float* of_weight);

void swiglu(const float* gate, const float* up, int64_t count, float* hidden);
/// Replaces `gate` and `up` by their gradients, and `gradient` by what swiglu gave.
void swiglu_backward(float* gate, float* up, float* gradient, int64_t count);

/// `x` is [rows, heads, 2, half], and the tables are [seq_len, half].
void rotate(float* x, const float* cos, const float* sin, float direction, int64_t rows, int64_t seq_len, int64_t heads,
            int64_t half);

}  // namespace isograd::cpu
