#include "reference/model.hpp"

#include "reference/chunked_attention.hpp"
#include "reference/fp8.hpp"
#include "reference/random.hpp"
#include "reference/weights.hpp"

namespace isograd::reference {
namespace {

/// Has the value of `replacement`, and hands its gradient on to x.
at::Tensor standing_in(const at::Tensor& replacement, const at::Tensor& x) { return replacement + (x - x.detach()); }

at::Tensor rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  return x * at::rsqrt(x.square().mean(-1, /*keepdim=*/true) + epsilon) * weight;
}

at::Tensor own_quantiser(const std::string& site, const at::Tensor& /*tokens*/, const at::Tensor& x) {
  return quantise(x, site.starts_with(input_site) ? fp8_forward : fp8_backward).real(x.scalar_type());
}

}  // namespace

Parameters initial_parameters(const Workload& workload) {
  return [&workload](const ParameterSpec& spec, Range span) {
    return initial_values(workload, spec, Box::whole(spec.shape), span);
  };
}

Model::Model(const Workload& workload, Precision precision, Setting setting)
    : workload(workload),
      architecture(workload.model),
      data(workload),
      dtypes(dtypes_of(precision)),
      setting(std::move(setting)),
      quantises(precision == Precision::Fp8),
      core_(workload.model, workload.seq_len, master()) {}

/// With bf16 messages, whatever any layout could send is rounded, and so is its gradient.
at::Tensor Model::as_sent(const at::Tensor& x) const {
  return workload.bf16_messages ? x.to(dtypes.working).to(dtypes.master) : x;
}

at::Tensor Model::norm(const Tensors& weights, const std::string& prefix, const at::Tensor& x) const {
  const at::Tensor weight = as_sent(weights.at(prefix + ".norm.weight"));
  const double epsilon = workload.model.norm_epsilon;
  const at::Tensor normed =
      workload.model.is_llama()
          ? rms_norm(x, weight, epsilon)
          : at::layer_norm(x, weight.sizes(), weight, as_sent(weights.at(prefix + ".norm.bias")), epsilon);
  return normed.to(dtypes.working);
}

std::vector<at::Tensor> Model::project(const Tensors& weights, const Strings& names, const at::Tensor& x,
                                       const at::Tensor& tokens, const Anchors& anchors) const {
  const bool in_fp8 = quantises || anchors.operands;
  const Quantiser& quantiser = anchors.operands ? anchors.operands : own_quantiser;
  at::Tensor input = in_fp8 ? x.to(dtypes.master) : x;
  if (in_fp8) input = standing_in(quantiser(input_site + names.front(), tokens, input.detach()), input);
  std::vector<at::Tensor> outputs;
  for (const std::string& name : names) {
    const at::Tensor& weight = weights.at(name + ".weight");
    const at::Tensor bias = weights.contains(name + ".bias") ? weights.at(name + ".bias") : at::Tensor();
    if (!in_fp8) {
      outputs.push_back(reference::linear(input, weight, bias));
      continue;
    }
    const at::Tensor product =
        input.mm(standing_in(quantise(weight.detach(), fp8_forward).real(dtypes.master), weight).t());
    if (product.requires_grad())
      product.register_hook(
          [=](const at::Tensor& gradient) { return quantiser(gradient_site + name, tokens, gradient); });
    outputs.push_back((bias.defined() ? product + as_sent(bias) : product).to(dtypes.working));
  }
  return outputs;
}

at::Tensor Model::attend(const SegmentSpec& spec, const Tensors& weights, std::vector<at::Tensor> projected,
                         const Rows& rows) const {
  const ModelDims& dims = workload.model;
  for (size_t i = 0; i < 2; ++i) {
    at::Tensor& x = projected[i];
    if (dims.head_norms) {
      const at::Tensor weight = as_sent(weights.at(spec.inputs[i] + "_norm.weight"));
      x = rms_norm(x.view({-1, dims.head_dim()}).to(dtypes.master), weight, dims.norm_epsilon)
              .to(dtypes.working)
              .view(x.sizes());
    }
    x = core_.rotate(x, rows.positions);
  }
  // The other precisions have kernels that keep no scores, on every device, but a mask is as large.
  const bool is_cut = (dtypes.working == at::kDouble || workload.packing) && setting.chunks.queries < workload.seq_len;
  if (!is_cut)
    return causal_attention(projected[0], projected[1], projected[2], workload.seq_len, dims.head_dim(),
                            workload.packing ? rows.starts : at::Tensor());
  const auto heads = [&](const at::Tensor& x) {
    return x.view({x.size(0) / workload.seq_len, workload.seq_len, -1, dims.head_dim()})
        .transpose(1, 2)
        .to(dtypes.master);
  };
  const at::Tensor mixed = chunked_attention(heads(projected[0]), heads(projected[1]), heads(projected[2]), rows.starts,
                                             setting.chunks.queries);
  return mixed.transpose(1, 2).reshape(projected[0].sizes()).to(dtypes.working);
}

at::Tensor Model::segment(const SegmentSpec& spec, const Tensors& weights, const at::Tensor& x,
                          const Rows& rows) const {
  const auto dropout = [&](const at::Tensor& values, const std::string& site) {
    if (workload.dropout == 0) return values;
    const MaskBlock block{site, rows.step, rows.tokens, {0, values.size(1)}, values.size(1)};
    return values * dropout_mask(workload.seed, workload.dropout, block).to(setting.device) / (1 - workload.dropout);
  };
  at::Tensor stream = as_sent(x);
  if (spec.kind == SegmentKind::Head) return norm(weights, spec.prefix, stream).to(dtypes.master);
  if (spec.kind == SegmentKind::Embedding) {
    if (workload.model.positions > 0)
      stream = stream + as_sent(weights.at("position.weight")).index_select(0, rows.positions);
    return dropout(stream, spec.prefix);
  }
  const at::Tensor normed = norm(weights, spec.prefix, stream);
  if (spec.kind == SegmentKind::Experts)
    return stream + dropout(mixture(spec, weights, normed, rows), spec.prefix + ".residual");
  const at::Tensor tokens = indices_of({rows.tokens});
  const std::vector<at::Tensor> projected = project(weights, spec.inputs, normed, tokens, *rows.anchors);
  const at::Tensor hidden =
      dropout(spec.kind == SegmentKind::Attention ? attend(spec, weights, projected, rows) : Core::activate(projected),
              spec.prefix + ".hidden");
  const at::Tensor update = project(weights, {spec.prefix + ".out"}, hidden, tokens, *rows.anchors).front();
  return stream + dropout(update.to(dtypes.master), spec.prefix + ".residual");
}

at::Tensor Model::logits(const at::Tensor& normed, const at::Tensor& table) const {
  return reference::linear(normed.to(dtypes.working), table, {}).to(dtypes.master);
}

}  // namespace isograd::reference
