#include "harness/parallel/layer_ops.hpp"

namespace isograd {
namespace {

/// sum += a · b, in one kernel where the dtypes allow.
void add_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
  if (sum.scalar_type() == a.scalar_type()) {
    sum.addmm_(a, b);
  } else {
    sum.add_(reference::matmul(a, b));
  }
}

}  // namespace

LayerOps::LayerOps(const Context& context, ParameterStore& parameters, GradientStore& gradients)
    : context(context),
      parameters(parameters),
      gradients(gradients),
      tp(context),
      core(context.model.dims, context.workload.seq_len, context.master()),
      rope(context.model.dims, context.workload.seq_len, context.master()) {}

LayerOps::Normed LayerOps::norm(const std::string& prefix, const at::Tensor& x) const {
  const at::Tensor weight = parameters.weight(prefix + ".norm.weight");
  if (context.model.dims.is_llama()) {
    const auto [output, inverse_std] = llama::rms_norm(x, weight, context.model.dims.norm_epsilon);
    return {output.to(context.dtypes.working), x, {}, inverse_std};
  }
  const auto [output, mean, inverse_std] = at::native_layer_norm(
      x, weight.sizes(), weight, parameters.weight(prefix + ".norm.bias"), context.model.dims.norm_epsilon);
  return {output.to(context.dtypes.working), x, mean, inverse_std};
}

at::Tensor LayerOps::norm_backward(const std::string& prefix, const Normed& saved, const at::Tensor& gradient) const {
  const std::string weight_name = prefix + ".norm.weight";
  const std::string bias_name = prefix + ".norm.bias";
  const at::Tensor weight = parameters.weight(weight_name);
  if (context.model.dims.is_llama()) {
    return llama::rms_norm_backward(gradient, saved.input, weight, saved.inverse_std,
                                    gradients.trains(weight_name) ? gradients.accumulator(weight_name) : at::Tensor());
  }
  const auto [of_input, of_weight, of_bias] =
      at::native_layer_norm_backward(gradient, saved.input, weight.sizes(), saved.mean, saved.inverse_std, weight,
                                     parameters.weight(bias_name), {true, true, true});
  if (gradients.trains(weight_name)) gradients.accumulator(weight_name).add_(of_weight);
  if (gradients.trains(bias_name)) gradients.accumulator(bias_name).add_(of_bias);
  return of_input;
}

at::Tensor LayerOps::input_gradient(const std::vector<std::string>& weights,
                                    const std::vector<at::Tensor>& gradients) const {
  const auto weight = [&](size_t i) { return parameters.weight(weights[i]).to(context.dtypes.working); };
  at::Tensor sum = reference::matmul(gradients[0], weight(0)).to(context.dtypes.master);
  for (size_t i = 1; i < weights.size(); ++i) add_product(sum, gradients[i], weight(i));
  return sum;
}

void LayerOps::add_weight_gradient(const std::string& weight, const at::Tensor& gradient, const at::Tensor& input,
                                   Deferred* deferred) const {
  if (!gradients.trains(weight)) return;
  if (deferred != nullptr) {
    deferred->emplace_back([=, this] { add_weight_gradient(weight, gradient, input, nullptr); });
  } else {
    add_product(gradients.accumulator(weight), gradient.t(), input);
  }
}

void LayerOps::add_bias_gradient(const std::string& bias, const at::Tensor& gradient) const {
  if (gradients.trains(bias))
    gradients.accumulator(bias).add_(gradient.sum(0, /*keepdim=*/false, context.dtypes.master));
}

at::Tensor LayerOps::mask(const reference::MaskBlock& block) const {
  if (context.workload.dropout == 0) return {};
  return context.policies->dropout_mask(context.workload.seed, context.workload.dropout, block).to(context.device);
}

at::Tensor LayerOps::stream_mask(const std::string& site, const Pass& pass) const {
  const Range local = context.plan.local_tokens(pass.tokens.size());
  const int64_t hidden = context.model.dims.hidden;
  return mask({site, pass.step, {pass.tokens.begin + local.begin, pass.tokens.begin + local.end}, {0, hidden}, hidden});
}

at::Tensor LayerOps::hidden_mask(const std::string& site, const Pass& pass, const std::string& out_weight) const {
  const Slot& slot = *context.locate(out_weight).slot;
  const Range columns{slot.box.offset[1], slot.box.offset[1] + slot.box.extent[1]};
  return mask({site, pass.step, pass.tokens, columns, context.model.parameters[slot.parameter].shape[1]});
}

at::Tensor LayerOps::dropout(const at::Tensor& x, const at::Tensor& mask) const {
  return mask.defined() ? (x * mask).div_(1 - context.workload.dropout) : x;
}

}  // namespace isograd
