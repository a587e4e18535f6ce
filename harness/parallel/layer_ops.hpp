#pragma once

#include <functional>

#include "harness/parallel/context_parallel.hpp"
#include "harness/parallel/fp8_products.hpp"
#include "harness/parallel/gradient_store.hpp"
#include "harness/parallel/parameter_store.hpp"
#include "harness/parallel/routers.hpp"
#include "harness/parallel/tensor_parallel.hpp"
#include "reference/layers.hpp"

namespace isograd {

/// Weight gradients that a segment's backward leaves for later, under the zero-bubble schedule.
using Deferred = std::vector<std::function<void()>>;

/// The operations that touch weights, forward and backward. Backward is written out, not left to autograd: it
/// reads the weights anew, so FSDP can free them in between; it adds straight into the gradient buckets; it can put
/// weight gradients off; and every collective stays on the main thread, in the order of the plan.
class LayerOps {
 public:
  LayerOps(const Context& context, ParameterStore& parameters, GradientStore& gradients, Routers& routers,
           Fp8Products& fp8);

  struct Normed {
    at::Tensor output;  ///< In the working dtype.
    at::Tensor input;
    at::Tensor mean;
    at::Tensor inverse_std;
  };

  Normed norm(const std::string& prefix, const at::Tensor& x) const;
  /// The input's gradient, plus `skip` if that is defined. May overwrite `gradient`.
  at::Tensor norm_backward(const std::string& prefix, const Normed& saved, const at::Tensor& gradient,
                           const at::Tensor& skip) const;

  /// The RMSNorm of each head of a projection's output, in place. Backward replaces the gradient likewise.
  Normed norm_heads(const std::string& projection, const at::Tensor& x) const;
  void norm_heads_backward(const std::string& projection, const Normed& saved, const at::Tensor& gradient) const;

  /// All of a segment's input projections in one product, side by side.
  at::Tensor project(const SegmentSpec& segment, const at::Tensor& x, const TokenIds& tokens) const;
  /// Each projection's columns of such a tensor.
  std::vector<at::Tensor> split(const SegmentSpec& segment, const at::Tensor& projected) const;
  /// Sets `of_x`, which is then not yet summed over tp.
  void project_backward(const at::Tensor& of_x, const SegmentSpec& segment, const at::Tensor& gradient,
                        const TokenIds& tokens) const;
  void add_projection_gradients(const SegmentSpec& segment, const at::Tensor& gradient, const at::Tensor& x,
                                Deferred* deferred) const;

  /// Sets `partial` to this rank's part of the output projection, without its bias.
  void project_out(const at::Tensor& partial, const SegmentSpec& segment, const at::Tensor& hidden,
                   const TokenIds& tokens) const;
  at::Tensor project_out_backward(const SegmentSpec& segment, const at::Tensor& gradient, const TokenIds& tokens) const;

  /// Copies whole heads, and turns them if the model has RoPE. The direction -1 is its backward. `to` may be `from`.
  void rotate(const at::Tensor& to, const at::Tensor& from, const Pass& pass, int direction) const;

  /// Now, or into `deferred` if that is not null.
  void add_weight_gradient(const std::string& weight, const at::Tensor& gradient, const at::Tensor& input,
                           Deferred* deferred) const;
  void add_bias_gradient(const std::string& bias, const at::Tensor& gradient) const;

  /// The mask for this rank's tokens between segments, or for its features of `out_weight`'s input. Undefined
  /// without dropout.
  at::Tensor stream_mask(const std::string& site, const Pass& pass) const;
  at::Tensor hidden_mask(const std::string& site, const Pass& pass, const std::string& out_weight) const;
  /// Its own backward.
  at::Tensor dropout(const at::Tensor& x, const at::Tensor& mask) const;

  const Context& context;
  ParameterStore& parameters;
  GradientStore& gradients;
  Routers& routers;
  TensorParallel tp;
  ContextParallel cp;

 private:
  /// For some of a pass's tokens, which may reach into sp's padding.
  at::Tensor mask(const std::string& site, const Pass& pass, Range tokens, Range columns, int64_t width) const;
  bool in_fp8() const { return context.workload.precision == Precision::Fp8; }
  /// A segment's input weights or biases as one tensor: a copy, unless they lie so already. Undefined if it has none.
  at::Tensor joined(const SegmentSpec& segment, const char* suffix) const;

  Fp8Products& fp8_;
};

}  // namespace isograd
