#include "reference/model.hpp"

#include "reference/chunked_attention.hpp"
#include "reference/random.hpp"
#include "reference/weights.hpp"

namespace isograd::reference {
namespace {

at::Tensor project(const Tensors& weights, const std::string& name, const at::Tensor& x) {
  const auto bias = weights.find(name + ".bias");
  return reference::linear(x, weights.at(name + ".weight"), bias == weights.end() ? at::Tensor() : bias->second);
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
          ? x * at::rsqrt(x.square().mean(-1, /*keepdim=*/true) + epsilon) * weight
          : at::layer_norm(x, weight.sizes(), weight, as_sent(weights.at(prefix + ".norm.bias")), epsilon);
  return normed.to(dtypes.working);
}

at::Tensor Model::mix(SegmentKind kind, const std::vector<at::Tensor>& projected) const {
  // The other precisions have kernels that keep no scores, on every device.
  const bool is_cut = dtypes.working == at::kDouble && setting.chunks.queries < workload.seq_len;
  if (kind != SegmentKind::Attention || !is_cut) return core_(kind, projected);
  const auto heads = [&](const at::Tensor& x) {
    return x.view({x.size(0) / workload.seq_len, workload.seq_len, -1, workload.model.head_dim()}).transpose(1, 2);
  };
  const at::Tensor mixed = chunked_attention(heads(core_.rotate(projected[0])), heads(core_.rotate(projected[1])),
                                             heads(projected[2]), setting.chunks.queries);
  return mixed.transpose(1, 2).reshape(projected[0].sizes());
}

at::Tensor Model::segment(const SegmentSpec& spec, const Tensors& weights, const at::Tensor& x, int step,
                          Range tokens) const {
  const auto dropout = [&](const at::Tensor& values, const std::string& site) {
    if (workload.dropout == 0) return values;
    const MaskBlock block{site, step, tokens, {0, values.size(1)}, values.size(1)};
    return values * dropout_mask(workload.seed, workload.dropout, block).to(setting.device) / (1 - workload.dropout);
  };
  at::Tensor stream = as_sent(x);
  if (spec.kind == SegmentKind::Head) return norm(weights, spec.prefix, stream).to(dtypes.master);
  if (spec.kind == SegmentKind::Embedding) {
    if (workload.model.positions > 0) {
      const at::Tensor positions = as_sent(weights.at("position.weight")).narrow(0, 0, workload.seq_len);
      stream = (stream.view({-1, workload.seq_len, x.size(1)}) + positions).view(x.sizes());
    }
    return dropout(stream, spec.prefix);
  }
  const at::Tensor normed = norm(weights, spec.prefix, stream);
  std::vector<at::Tensor> projected;
  projected.reserve(spec.inputs.size());
  for (const std::string& name : spec.inputs) projected.push_back(project(weights, name, normed));
  const at::Tensor hidden = dropout(mix(spec.kind, projected), spec.prefix + ".hidden");
  return stream + dropout(project(weights, spec.prefix + ".out", hidden).to(dtypes.master), spec.prefix + ".residual");
}

at::Tensor Model::logits(const at::Tensor& normed, const at::Tensor& table) const {
  return reference::linear(normed.to(dtypes.working), table, {}).to(dtypes.master);
}

}  // namespace isograd::reference
