#include "harness/parallel/layer_ops.hpp"

namespace isograd {

LayerOps::LayerOps(const Context& context, ParameterStore& parameters, GradientStore& gradients, Routers& routers,
                   Fp8Products& fp8)
    : context(context),
      parameters(parameters),
      gradients(gradients),
      routers(routers),
      tp(context),
      cp(context),
      fp8_(fp8) {}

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

LayerOps::Normed LayerOps::norm_heads(const std::string& projection, const at::Tensor& x) const {
  const auto [master, working] = context.dtypes;
  const at::Tensor heads = at::empty(x.sizes(), context.master()).copy_(x).view({-1, context.model.dims.head_dim()});
  const auto [output, inverse_std] = context.kernels.rms_norm(
      heads, parameters.weight(projection + "_norm.weight").to(master), context.model.dims.norm_epsilon, working);
  x.copy_(output.view(x.sizes()));
  return {{}, heads, {}, inverse_std};
}

void LayerOps::norm_heads_backward(const std::string& projection, const Normed& saved,
                                   const at::Tensor& gradient) const {
  const std::string name = projection + "_norm.weight";
  const at::Tensor of_heads = at::empty(gradient.sizes(), context.master()).copy_(gradient).view(saved.input.sizes());
  gradient.copy_(context.kernels
                     .rms_norm_backward(of_heads, saved.input, parameters.weight(name).to(context.dtypes.master),
                                        saved.inverse_std, {},
                                        gradients.trains(name) ? gradients.accumulator(name) : at::Tensor())
                     .view(gradient.sizes()));
}

at::Tensor LayerOps::joined(const SegmentSpec& segment, const char* suffix) const {
  if (context.holds(Context::joint(segment, suffix))) return parameters.weight(Context::joint(segment, suffix));
  if (!context.holds(segment.inputs.front() + suffix)) return {};
  std::vector<at::Tensor> parts;
  for (const std::string& name : segment.inputs) parts.push_back(parameters.weight(name + suffix));
  return at::cat(parts);
}

at::Tensor LayerOps::project(const SegmentSpec& segment, const at::Tensor& x, const TokenIds& tokens) const {
  const at::Tensor bias = joined(segment, ".bias");
  if (in_fp8()) {
    const at::Tensor product = fp8_.forward(segment.inputs, x, tokens);
    return (bias.defined() ? product.add_(bias) : product).to(x.scalar_type());
  }
  const at::Tensor weight = joined(segment, ".weight");
  return bias.defined() ? reference::linear(x, weight, bias) : context.kernels.product(x, weight.t(), x.scalar_type());
}

std::vector<at::Tensor> LayerOps::split(const SegmentSpec& segment, const at::Tensor& projected) const {
  Shape widths;
  for (const std::string& name : segment.inputs) widths.push_back(context.locate(name + ".weight").slot->box.extent[0]);
  return projected.split_with_sizes(widths, 1);
}

void LayerOps::project_backward(const at::Tensor& of_x, const SegmentSpec& segment, const at::Tensor& gradient,
                                const TokenIds& tokens) const {
  if (!in_fp8())
    return context.kernels.multiply(of_x, kernels::Kernels::Into::Set, gradient, joined(segment, ".weight"));
  const std::vector<at::Tensor> parts = split(segment, gradient);
  const at::Tensor sum = fp8_.input_gradient(segment.inputs[0], parts[0], tokens);
  for (size_t i = 1; i < parts.size(); ++i) sum.add_(fp8_.input_gradient(segment.inputs[i], parts[i], tokens));
  of_x.copy_(sum);
}

void LayerOps::project_out(const at::Tensor& partial, const SegmentSpec& segment, const at::Tensor& hidden,
                           const TokenIds& tokens) const {
  const std::string name = segment.prefix + ".out";
  if (!in_fp8())
    return context.kernels.multiply(partial, kernels::Kernels::Into::Set, hidden,
                                    parameters.weight(name + ".weight").t());
  partial.copy_(fp8_.forward({name}, hidden, tokens));
}

at::Tensor LayerOps::project_out_backward(const SegmentSpec& segment, const at::Tensor& gradient,
                                          const TokenIds& tokens) const {
  const std::string name = segment.prefix + ".out";
  if (in_fp8()) return fp8_.input_gradient(name, gradient, tokens).to(gradient.scalar_type());
  return context.kernels.product(gradient, parameters.weight(name + ".weight"), gradient.scalar_type());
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

void LayerOps::rotate(const at::Tensor& to, const at::Tensor& from, const Pass& pass, int direction) const {
  if (pass.cos.defined()) {
    context.kernels.rotate(to, from, pass.cos, pass.sin, direction);
  } else {
    to.copy_(from);
  }
}

void LayerOps::add_weight_gradient(const std::string& weight, const at::Tensor& gradient, const at::Tensor& input,
                                   Deferred* deferred) const {
  if (!gradients.trains(weight)) return;
  if (deferred != nullptr) {
    deferred->emplace_back([=, this] { add_weight_gradient(weight, gradient, input, nullptr); });
  } else if (context.buckets[context.locate(weight).bucket]->format == Format::Fp8) {
    gradients.accumulator(weight).add_(fp8_.weight_gradient(gradient, input));
  } else {
    gradients.add_product(weight, gradient.t(), input);
  }
}

void LayerOps::add_bias_gradient(const std::string& bias, const at::Tensor& gradient) const {
  if (gradients.trains(bias))
    gradients.accumulator(bias).add_(gradient.sum(0, /*keepdim=*/false, context.dtypes.master));
}

at::Tensor LayerOps::mask(const std::string& site, const Pass& pass, Range tokens, Range columns, int64_t width) const {
  if (context.workload.dropout == 0) return {};
  const int64_t first = pass.whole_rows.begin;
  const bool is_cut = context.plan.cp.size() > 1;
  const MaskDraw draw = context.policies->dropout_draw(
      {context.workload.seed,
       {site, pass.step, is_cut ? pass.whole_rows : Range{first + tokens.begin, first + tokens.end}, columns, width}});
  const at::Tensor kept = context.kernels.dropout_mask(draw.seed, context.workload.dropout, draw.block, context.device);
  return is_cut ? kept.index_select(0, padded_cut(pass.tokens.ids - first, tokens)) : kept;
}

at::Tensor LayerOps::stream_mask(const std::string& site, const Pass& pass) const {
  const int64_t hidden = context.model.dims.hidden;
  return mask(site, pass, context.plan.local_tokens(pass.size()), {0, hidden}, hidden);
}

at::Tensor LayerOps::hidden_mask(const std::string& site, const Pass& pass, const std::string& out_weight) const {
  const Slot& slot = *context.locate(out_weight).slot;
  const Range columns{slot.box.offset[1], slot.box.offset[1] + slot.box.extent[1]};
  return mask(site, pass, {0, pass.size()}, columns, context.model.parameters[slot.parameter].shape[1]);
}

at::Tensor LayerOps::dropout(const at::Tensor& x, const at::Tensor& mask) const {
  return mask.defined() ? (x * mask).div_(1 - context.workload.dropout) : x;
}

}  // namespace isograd
