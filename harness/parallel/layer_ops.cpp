#include "harness/parallel/layer_ops.hpp"

namespace isograd {

LayerOps::LayerOps(const Context& context, ParameterStore& parameters, GradientStore& gradients)
    : context(context),
      parameters(parameters),
      gradients(gradients),
      tp(context),
      core(context.model.dims, context.workload.seq_len, context.master()) {
  const ModelDims& dims = context.model.dims;
  if (!dims.is_llama()) return;
  const at::Tensor angles = reference::rope_angles(dims, context.workload.seq_len).squeeze(1);
  cos_ = angles.cos().mul_(dims.rope.gain).to(context.master());
  sin_ = angles.sin().mul_(dims.rope.gain).to(context.master());
}

LayerOps::Normed LayerOps::norm(const std::string& prefix, const at::Tensor& x) const {
  const auto [master, working] = context.dtypes;
  const at::Tensor weight = parameters.weight(prefix + ".norm.weight");
  const double epsilon = context.model.dims.norm_epsilon;
  if (context.model.dims.is_llama()) {
    const auto [output, inverse_std] = context.kernels.rms_norm(x, weight, epsilon, working);
    return {output, x, {}, inverse_std};
  }
  // Widened, since on a CPU LibTorch would keep the mean and the deviation of a bf16 row in bf16.
  const auto [output, mean, inverse_std] = at::native_layer_norm(
      x.to(master), weight.sizes(), weight.to(master), parameters.weight(prefix + ".norm.bias").to(master), epsilon);
  return {output.to(working), x, mean, inverse_std};
}

at::Tensor LayerOps::norm_backward(const std::string& prefix, const Normed& saved, const at::Tensor& gradient,
                                   const at::Tensor& skip) const {
  const std::string weight_name = prefix + ".norm.weight";
  const std::string bias_name = prefix + ".norm.bias";
  const at::Tensor weight = parameters.weight(weight_name);
  if (context.model.dims.is_llama()) {
    return context.kernels.rms_norm_backward(
        gradient, saved.input, weight, saved.inverse_std, skip,
        gradients.trains(weight_name) ? gradients.accumulator(weight_name) : at::Tensor());
  }
  const at::ScalarType master = context.dtypes.master;
  const auto [of_input, of_weight, of_bias] = at::native_layer_norm_backward(
      gradient.to(master), saved.input.to(master), weight.sizes(), saved.mean, saved.inverse_std, weight.to(master),
      parameters.weight(bias_name).to(master), {true, true, true});
  if (gradients.trains(weight_name)) gradients.accumulator(weight_name).add_(of_weight);
  if (gradients.trains(bias_name)) gradients.accumulator(bias_name).add_(of_bias);
  return (skip.defined() ? of_input.add_(skip) : of_input).to(context.stream);
}

at::Tensor LayerOps::joined(const SegmentSpec& segment, const char* suffix) const {
  if (context.holds(Context::joint(segment, suffix))) return parameters.weight(Context::joint(segment, suffix));
  if (!context.holds(segment.inputs.front() + suffix)) return {};
  std::vector<at::Tensor> parts;
  for (const std::string& name : segment.inputs) parts.push_back(parameters.weight(name + suffix));
  return at::cat(parts);
}

at::Tensor LayerOps::project(const SegmentSpec& segment, const at::Tensor& x) const {
  const at::Tensor weight = joined(segment, ".weight");
  const at::Tensor bias = joined(segment, ".bias");
  return bias.defined() ? reference::linear(x, weight, bias) : context.kernels.product(x, weight.t(), x.scalar_type());
}

std::vector<at::Tensor> LayerOps::split(const SegmentSpec& segment, const at::Tensor& projected) const {
  Shape widths;
  for (const std::string& name : segment.inputs) widths.push_back(context.locate(name + ".weight").slot->box.extent[0]);
  return projected.split_with_sizes(widths, 1);
}

at::Tensor LayerOps::project_backward(const SegmentSpec& segment, const at::Tensor& gradient) const {
  return context.kernels.product(gradient, joined(segment, ".weight"), context.stream);
}

void LayerOps::add_projection_gradients(const SegmentSpec& segment, const at::Tensor& gradient, const at::Tensor& x,
                                        Deferred* deferred) const {
  const auto for_each_part = [&](const char* suffix, auto add) {
    if (context.holds(Context::joint(segment, suffix))) {
      add(Context::joint(segment, suffix), gradient);
    } else if (context.holds(segment.inputs.front() + suffix)) {
      const std::vector<at::Tensor> parts = split(segment, gradient);
      for (size_t i = 0; i < parts.size(); ++i) add(segment.inputs[i] + suffix, parts[i]);
    }
  };
  for_each_part(".weight",
                [&](const std::string& name, const at::Tensor& part) { add_weight_gradient(name, part, x, deferred); });
  for_each_part(".bias", [&](const std::string& name, const at::Tensor& part) { add_bias_gradient(name, part); });
}

void LayerOps::rotate(const at::Tensor& to, const at::Tensor& from, int direction) const {
  if (cos_.defined()) {
    context.kernels.rotate(to, from, cos_, sin_, direction);
  } else {
    to.copy_(from);
  }
}

void LayerOps::add_weight_gradient(const std::string& weight, const at::Tensor& gradient, const at::Tensor& input,
                                   Deferred* deferred) const {
  if (!gradients.trains(weight)) return;
  if (deferred != nullptr) {
    deferred->emplace_back([=, this] { add_weight_gradient(weight, gradient, input, nullptr); });
  } else {
    gradients.add_product(weight, gradient.t(), input);
  }
}

void LayerOps::add_bias_gradient(const std::string& bias, const at::Tensor& gradient) const {
  if (gradients.trains(bias))
    gradients.accumulator(bias).add_(gradient.sum(0, /*keepdim=*/false, context.dtypes.master));
}

at::Tensor LayerOps::mask(const reference::MaskBlock& block) const {
  if (context.workload.dropout == 0) return {};
  const MaskDraw draw = context.policies->dropout_draw({context.workload.seed, block});
  return context.kernels.dropout_mask(draw.seed, context.workload.dropout, draw.block, context.device);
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
