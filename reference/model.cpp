#include "reference/model.hpp"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "reference/random.hpp"
#include "reference/weights.hpp"

namespace isograd::reference {
namespace {

at::Tensor project(const Tensors& parameters, const std::string& name, const at::Tensor& x) {
  const auto bias = parameters.find(name + ".bias");
  return reference::linear(x, parameters.at(name + ".weight"), bias == parameters.end() ? at::Tensor() : bias->second);
}

}  // namespace

Tensors initial_parameters(const Workload& workload) {
  const Architecture architecture(workload.model);
  Tensors parameters;
  for (const ParameterSpec& spec : architecture.parameters) {
    parameters[spec.name] =
        initial_values(workload, spec, Box::whole(spec.shape), {0, elements(spec.shape)}).view(spec.shape);
  }
  return parameters;
}

Model::Model(const Workload& workload, Precision precision, at::Device device)
    : workload_(workload),
      architecture_(workload.model),
      data_(workload),
      dtypes_(dtypes_of(precision)),
      device_(device),
      core_(workload.model, workload.seq_len, at::dtype(dtypes_.master).device(device)) {}

at::Tensor Model::norm(const Tensors& parameters, const std::string& prefix, const at::Tensor& x) const {
  const at::Tensor& weight = parameters.at(prefix + ".norm.weight");
  const at::Tensor normed =
      workload_.model.is_llama()
          ? x * at::rsqrt(x.square().mean(-1, /*keepdim=*/true) + workload_.model.norm_epsilon) * weight
          : at::layer_norm(x, weight.sizes(), weight, parameters.at(prefix + ".norm.bias"),
                           workload_.model.norm_epsilon);
  return normed.to(dtypes_.working);
}

at::Tensor Model::dropout(const at::Tensor& x, const std::string& site, int step) const {
  if (workload_.dropout == 0) return x;
  const MaskBlock whole{site, step, {0, x.size(0)}, {0, x.size(1)}, x.size(1)};
  return x * dropout_mask(workload_.seed, workload_.dropout, whole).to(device_) / (1 - workload_.dropout);
}

at::Tensor Model::logits(const Tensors& parameters, const at::Tensor& inputs, int step) const {
  at::Tensor x = at::embedding(parameters.at("embed.weight"), inputs.to(device_));  // [batch, seq_len, hidden]
  if (workload_.model.positions > 0) x = x + parameters.at("position.weight").narrow(0, 0, workload_.seq_len);
  x = dropout(x.flatten(0, 1), "embed", step);  // [tokens, hidden]

  for (const SegmentSpec& segment : architecture_.segments) {
    if (segment.kind == SegmentKind::Embedding || segment.kind == SegmentKind::Head) continue;
    const at::Tensor normed = norm(parameters, segment.prefix, x);
    std::vector<at::Tensor> projected;
    projected.reserve(segment.inputs.size());
    for (const std::string& name : segment.inputs) projected.push_back(project(parameters, name, normed));
    const at::Tensor hidden = dropout(core_(segment.kind, projected), segment.prefix + ".hidden", step);
    const at::Tensor update = project(parameters, segment.prefix + ".out", hidden).to(dtypes_.master);
    x = x + dropout(update, segment.prefix + ".residual", step);
  }
  return reference::linear(norm(parameters, "head", x), parameters.at(architecture_.head_weight()), {})
      .to(dtypes_.master);
}

at::Tensor Model::token_losses(const Tensors& parameters, int step) const {
  const Batch batch = data_.rows(step, {0, workload_.batch});
  const at::Tensor losses =
      at::cross_entropy_loss(logits(parameters, batch.inputs, step), batch.targets.flatten().to(device_),
                             /*weight=*/{}, at::Reduction::None, ignored_target);
  return losses.view(batch.targets.sizes());
}

Tensors Model::placed(const Tensors& parameters) const {
  Tensors result;
  for (const auto& [name, tensor] : parameters) result[name] = tensor.to(device_, dtypes_.master).detach();
  return result;
}

Evaluation Model::summarise(const at::Tensor& token_losses, int step) const {
  return {token_losses.detach().to(at::kCPU, at::kDouble), data_.loss_tokens(step, {0, workload_.batch}), {}};
}

Evaluation Model::losses(const Tensors& parameters, int step) const {
  return summarise(token_losses(placed(parameters), step), step);
}

Evaluation Model::differentiate(const Tensors& parameters, int step, const std::vector<double>& row_weights) const {
  const c10::AutoGradMode differentiable(true);
  Tensors leaves = placed(parameters);
  std::vector<std::string> names;
  std::vector<at::Tensor> trained;
  for (const ParameterSpec& spec : architecture_.parameters) {
    if (!workload_.trains(spec)) continue;
    names.push_back(spec.name);
    trained.push_back(leaves.at(spec.name).requires_grad_());
  }
  const at::Tensor losses = token_losses(leaves, step);
  Evaluation evaluation = summarise(losses, step);
  const at::Tensor objective = row_weights.empty()
                                   ? losses.sum() / evaluation.tokens
                                   : (losses.sum(1) * at::tensor(row_weights).to(device_, dtypes_.master)).sum();
  const std::vector<at::Tensor> gradients = torch::autograd::grad({objective}, trained);
  for (size_t i = 0; i < names.size(); ++i) evaluation.gradients[names[i]] = gradients[i].cpu().contiguous();
  return evaluation;
}

}  // namespace isograd::reference
