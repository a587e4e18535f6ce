#pragma once

#include <ATen/ATen.h>

#include "harness/plan/model.hpp"

// Llama's elementwise operations with their backward. They work in place where they can, and keep less than autograd
// would. A one-threaded fp32 CPU rank runs fused loops, and any other LibTorch's kernels.
namespace isograd::llama {

/// The output and each row's inverse standard deviation, in x's dtype.
std::pair<at::Tensor, at::Tensor> rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon);
/// May overwrite `gradient`. Adds to `of_weight` if that is defined.
at::Tensor rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                             const at::Tensor& inverse_std, const at::Tensor& of_weight);

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up);
/// Replaces `gate` and `up` by their gradients, and returns what swiglu gave. May overwrite `gradient`.
at::Tensor swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& gradient);

class Rope {
 public:
  Rope(const ModelDims& dims, int64_t seq_len, const at::TensorOptions& master);
  /// Turns [tokens, whole heads] in place. The direction -1 is its backward.
  void rotate(const at::Tensor& x, int direction) const;

 private:
  at::Tensor cos_;  ///< [seq_len, 1, head_dim / 2]
  at::Tensor sin_;
};

}  // namespace isograd::llama
