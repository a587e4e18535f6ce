#pragma once

#include "reference/model.hpp"

namespace isograd::reference {

double global_norm(const Tensors& gradients);

/// What clipping multiplies gradients of this norm by, as in torch.nn.utils.clip_grad_norm_.
double clip_factor(const OptimizerSettings& settings, double norm);

/// What one update depends on beside the tensors. The diagnosis varies it to explain a wrong update.
struct UpdateRule {
  double lr;
  int count;  ///< Of updates, this one included.
  bool decays;
};

/// AdamW and SGD with momentum, as torch.optim defines them, one tensor at a time and in the parameter's dtype.
class Optimizer {
 public:
  explicit Optimizer(const OptimizerSettings& settings) : settings_(settings) {}

  /// Clips, then replaces each parameter that has a gradient.
  void step(Tensors& parameters, const Tensors& gradients, int step);

  // One tensor's step in two halves, for a caller that cannot hold the whole model at once.
  UpdateRule rule(const at::Tensor& parameter, int step) const {
    return {settings_.lr_at(step), step + 1, parameter.dim() == 2};
  }
  /// Takes a clipped gradient into the tensor's moments.
  void absorb(const std::string& name, const at::Tensor& parameter, const at::Tensor& gradient);
  at::Tensor updated(const std::string& name, const at::Tensor& parameter, const UpdateRule& rule) const;

 private:
  OptimizerSettings settings_;
  Tensors first_;
  Tensors second_;
};

}  // namespace isograd::reference
