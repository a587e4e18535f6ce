#include "reference/optimizer.hpp"

#include <cmath>

#include "harness/support/slices.hpp"
#include "reference/muon.hpp"

namespace isograd::reference {

double clip_factor(const OptimizerSettings& settings, double norm) {
  return settings.clip_norm > 0 ? std::min(settings.clip_norm / (norm + 1e-6), 1.0) : 1.0;
}

std::vector<Range> Optimizer::spans_of(const ParameterSpec& spec) const {
  const Range all{0, elements(spec.shape)};
  return settings_.orthogonalises(spec) ? std::vector{all} : slices_of(all);
}

Optimizer::Moments Optimizer::stored(const Input& input) const {
  const auto read = [&](const char* moment, int index) {
    return settings_.state_tensors(!input.matrix.empty()) > index ? moments_.read(moment + input.name, input.span)
                                                                  : at::Tensor();
  };
  return {read("first ", 0), read("second ", 1)};
}

/// An undefined moment is zero.
Optimizer::Moments Optimizer::advanced(const Input& input, Moments moments) const {
  const auto decay = [&](at::Tensor& moment, double rate) -> const at::Tensor& {
    return moment = moment.defined() ? moment.mul_(rate) : at::zeros_like(input.parameter);
  };
  const at::Tensor& gradient = input.gradient;
  if (!input.matrix.empty()) {
    advance_momentum(decay(moments.first, 1), gradient);
  } else if (settings_.kind == OptimizerKind::Sgd) {
    decay(moments.first, settings_.momentum)
        .add_(gradient)
        .add_(input.parameter, input.decays ? settings_.weight_decay : 0);
  } else {
    decay(moments.first, OptimizerSettings::beta1).add_(gradient, 1 - OptimizerSettings::beta1);
    decay(moments.second, OptimizerSettings::beta2).addcmul_(gradient, gradient, 1 - OptimizerSettings::beta2);
  }
  return moments;
}

Optimizer::Moments Optimizer::absorb(const Input& input) {
  Moments moments = advanced(input, input.step > input.skipped ? stored(input) : Moments{});
  if (settings_.state_tensors() > 0) moments_.write("first " + input.name, input.size, input.span.begin, moments.first);
  if (moments.second.defined()) moments_.write("second " + input.name, input.size, input.span.begin, moments.second);
  return moments;
}

Optimizer::Moments Optimizer::absorbed(const Input& input) const {
  return settings_.state_tensors() > 0 ? stored(input) : advanced(input, {});
}

at::Tensor Optimizer::updated(const Input& input, const Moments& moments, const UpdateRule& rule) const {
  const at::Tensor& parameter = input.parameter;
  const double decay = rule.decays ? settings_.weight_decay : 0;
  if (!input.matrix.empty()) {
    const at::Tensor direction = muon_direction(moments.first, input.gradient).view(input.matrix);
    return (parameter * (1 - rule.lr * decay)).sub_(orthogonalise(direction, orthogonalises_in_).flatten(), rule.lr);
  }
  if (settings_.kind == OptimizerKind::Sgd) {
    // The momentum holds the usual decay already.
    const double absorbed = input.decays ? settings_.weight_decay : 0;
    return parameter - moments.first.add(parameter, decay - absorbed).mul_(rule.lr);
  }
  const at::Tensor mean = moments.first / (1 - std::pow(OptimizerSettings::beta1, rule.count));
  const at::Tensor spread = (moments.second / (1 - std::pow(OptimizerSettings::beta2, rule.count))).sqrt_();
  return (parameter * (1 - rule.lr * decay)).addcdiv_(mean, spread.add_(OptimizerSettings::epsilon), -rule.lr);
}

}  // namespace isograd::reference
