#pragma once

#include <functional>

#include "harness/parallel/gradient_store.hpp"
#include "harness/parallel/llama_ops.hpp"
#include "harness/parallel/parameter_store.hpp"
#include "harness/parallel/tensor_parallel.hpp"
#include "reference/layers.hpp"

namespace isograd {

/// One micro-batch of one step.
struct Pass {
  int step;
  Range tokens;        ///< In the flattened global batch.
  at::Tensor inputs;   ///< [tokens], on the device.
  at::Tensor targets;  ///< Likewise.
  double loss_weight;
};

/// Weight gradients that a segment's backward leaves for later, under the zero-bubble schedule.
using Deferred = std::vector<std::function<void()>>;

/// The operations that touch weights, forward and backward. Backward is written out, not left to autograd: it
/// reads the weights anew, so FSDP can free them in between; it adds straight into the gradient buckets; it can put
/// weight gradients off; and every collective stays on the main thread, in the order of the plan.
class LayerOps {
 public:
  LayerOps(const Context& context, ParameterStore& parameters, GradientStore& gradients);

  struct Normed {
    at::Tensor output;  ///< In the working dtype.
    at::Tensor input;
    at::Tensor mean;
    at::Tensor inverse_std;
  };

  Normed norm(const std::string& prefix, const at::Tensor& x) const;
  /// May overwrite `gradient`.
  at::Tensor norm_backward(const std::string& prefix, const Normed& saved, const at::Tensor& gradient) const;

  /// The gradient of the input that these weights' projections share, in the master dtype and not yet summed over tp.
  at::Tensor input_gradient(const std::vector<std::string>& weights, const std::vector<at::Tensor>& gradients) const;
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
  TensorParallel tp;
  reference::Core core;
  llama::Rope rope;

 private:
  at::Tensor mask(const reference::MaskBlock& block) const;
};

}  // namespace isograd
