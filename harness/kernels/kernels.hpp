#pragma once

#include <ATen/ATen.h>

#include <functional>

#include "reference/fp8.hpp"
#include "reference/precision.hpp"
#include "reference/random.hpp"

namespace isograd::kernels {

/// The native engine's arithmetic. This class has the *plain forms*, which are made of LibTorch's ordinary operators
/// and run on any device and in any dtype. A subclass replaces some by fused ones.
///
/// Tensors are [tokens, features]. A row is contiguous, but a tensor may be some columns of a wider one. bf16 values
/// are widened to fp32 for all but products, and per-token results are [tokens, 1] in that wider dtype.
class Kernels {
 public:
  virtual ~Kernels() = default;

  enum class Into { Set, Add };
  /// Sets `result` to a · b, or adds that. `b` is first rounded to a's dtype, which may be narrower than the result's.
  virtual void multiply(const at::Tensor& result, Into into, const at::Tensor& a, const at::Tensor& b) const;
  at::Tensor product(const at::Tensor& a, const at::Tensor& b, at::ScalarType dtype) const;
  /// a · b in fp32. The plain form widens both, and so needs no fp8 hardware.
  virtual at::Tensor fp8_product(const reference::Quantised& a, const reference::Quantised& b) const;

  struct Normed {
    at::Tensor output;
    at::Tensor inverse_std;
  };

  /// `weight` has x's dtype, and the output has `dtype`.
  virtual Normed rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon, at::ScalarType dtype) const;
  /// The gradient of `x`, plus `skip`, in x's dtype. It adds the weight's to `of_weight`. Those two may be undefined.
  /// May overwrite `gradient`.
  virtual at::Tensor rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                                       const at::Tensor& inverse_std, const at::Tensor& skip,
                                       const at::Tensor& of_weight) const;

  /// RoPE on whole heads, with tables of [seq_len, head_dim / 2]. The direction -1 is its backward. `to` may be `from`.
  virtual void rotate(const at::Tensor& to, const at::Tensor& from, const at::Tensor& cos, const at::Tensor& sin,
                      int direction) const;

  struct Attended {
    at::Tensor output;
    /// From the output's gradient to those of q, k and v, which it may overwrite. To be called once at most.
    std::function<std::vector<at::Tensor>(const at::Tensor&)> backward;
  };

  /// Causal, with as many key-value heads as `k` has.
  virtual Attended attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                             int64_t head_dim) const;

  /// Queries, and one part of the keys that they attend to. Each sequence has `length` of both. All are wide.
  struct KeyPart {
    at::Tensor q, k, v;
    at::Tensor visible;  ///< [tokens, 2], int32: the range of its sequence's keys in this part that a query sees.
    int64_t length, head_dim;
  };
  /// A softmax over the parts so far. It starts at zero, with `largest` at the lowest finite number.
  struct Softmax {
    at::Tensor output;   ///< Not yet divided by `sums`.
    at::Tensor largest;  ///< [tokens, heads]: of the scores, before they are scaled.
    at::Tensor sums;     ///< [tokens, heads]
  };
  struct PartGradients {
    at::Tensor q, k, v;
  };

  virtual void attend(const Softmax& running, const KeyPart& part) const;
  /// Adds one part's share to `sums`. `whole` has taken in all parts, and `means` has each head's ⟨gradient, output⟩.
  virtual void attend_backward(const PartGradients& sums, const KeyPart& part, const Softmax& whole,
                               const at::Tensor& gradient, const at::Tensor& means) const;

  virtual at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) const;
  /// Replaces `gate` and `up` by their gradients, and returns what swiglu gave. May overwrite `gradient`.
  virtual at::Tensor swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& gradient) const;

  // Cross-entropy over a slice of the vocabulary, in two halves. Between them the ranks add up their sums.
  /// Each row's sum of exp(logit - largest).
  virtual at::Tensor sum_exponentials(const at::Tensor& logits, const at::Tensor& largest) const;
  /// Replaces the logits by the gradient of the weighted losses. A target that is no column is another rank's.
  virtual void logit_gradients(const at::Tensor& logits, const at::Tensor& largest, const at::Tensor& sums,
                               const at::Tensor& weights, const at::Tensor& targets) const;

  /// As reference::dropout_mask, but on the device.
  virtual at::Tensor dropout_mask(uint64_t seed, double rate, const reference::MaskBlock& block,
                                  at::Device device) const;

  /// Of one or more flat tensors together, as an fp64 scalar on their device.
  virtual at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) const;
};

/// Kernels::fp8_product by LibTorch's _scaled_mm, which multiplies in fp8 where the device can.
at::Tensor scaled_product(const reference::Quantised& a, const reference::Quantised& b);

/// The fused kernels, or the plain forms if those are asked for, in fp64 or fp16, or on a device that is neither a CPU
/// nor CUDA. A process checks the fused ones when it first asks for them on a device and in a precision.
const Kernels& kernels_for(at::Device device, Precision precision, bool plain);

/// Runs each kernel on small seeded inputs. Throws, with the kernel's name, if one is further from its plain form in
/// fp64 than rounding explains.
void check_kernels(const Kernels& kernels, at::Device device, at::ScalarType working);

}  // namespace isograd::kernels
