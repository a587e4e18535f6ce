#include "reference/optimizer.hpp"

#include <cmath>

namespace isograd::reference {

double global_norm(const Tensors& gradients) {
  double squares = 0;
  for (const auto& [name, gradient] : gradients) squares += gradient.to(at::kDouble).square().sum().item<double>();
  return std::sqrt(squares);
}

double clip_factor(const OptimizerSettings& settings, double norm) {
  return settings.clip_norm > 0 ? std::min(settings.clip_norm / (norm + 1e-6), 1.0) : 1.0;
}

void Optimizer::step(Tensors& parameters, const Tensors& gradients, int step) {
  const double factor = clip_factor(settings_, global_norm(gradients));
  for (const auto& [name, gradient] : gradients) {
    at::Tensor& parameter = parameters.at(name);
    absorb(name, parameter, gradient * factor);
    parameter = updated(name, parameter, rule(parameter, step));
  }
}

void Optimizer::absorb(const std::string& name, const at::Tensor& parameter, const at::Tensor& gradient) {
  const auto moment = [&](Tensors& moments) {
    if (!moments.contains(name)) moments[name] = at::zeros_like(parameter);
    return moments[name];
  };
  if (settings_.kind == OptimizerKind::Sgd) {
    moment(first_)
        .mul_(settings_.momentum)
        .add_(gradient)
        .add_(parameter, parameter.dim() == 2 ? settings_.weight_decay : 0);
    return;
  }
  moment(first_).mul_(OptimizerSettings::beta1).add_(gradient, 1 - OptimizerSettings::beta1);
  moment(second_).mul_(OptimizerSettings::beta2).addcmul_(gradient, gradient, 1 - OptimizerSettings::beta2);
}

at::Tensor Optimizer::updated(const std::string& name, const at::Tensor& parameter, const UpdateRule& rule) const {
  const double decay = rule.decays ? settings_.weight_decay : 0;
  if (settings_.kind == OptimizerKind::Sgd) {
    // The momentum holds the usual decay already.
    const double absorbed = parameter.dim() == 2 ? settings_.weight_decay : 0;
    return parameter - first_.at(name).add(parameter, decay - absorbed).mul_(rule.lr);
  }
  const at::Tensor mean = first_.at(name) / (1 - std::pow(OptimizerSettings::beta1, rule.count));
  const at::Tensor spread = (second_.at(name) / (1 - std::pow(OptimizerSettings::beta2, rule.count))).sqrt_();
  return (parameter * (1 - rule.lr * decay)).addcdiv_(mean, spread.add_(OptimizerSettings::epsilon), -rule.lr);
}

}  // namespace isograd::reference
