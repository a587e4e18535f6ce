#pragma once

#include "reference/precision.hpp"

// Muon as torch.optim.Muon defines it, with Nesterov's momentum and the rate of "match_rms_adamw".

namespace isograd::reference {

/// Takes the gradient into the momentum.
inline void advance_momentum(const at::Tensor& momentum, const at::Tensor& gradient) {
  momentum.lerp_(gradient, 1 - OptimizerSettings::muon_momentum);
}

inline at::Tensor muon_direction(const at::Tensor& momentum, const at::Tensor& gradient) {
  return gradient.lerp(momentum, OptimizerSettings::muon_momentum);
}

/// What a whole matrix moves by, over the learning rate: five Newton-Schulz steps in this precision, which bring the
/// direction's singular values near 1. The result has the direction's dtype.
at::Tensor orthogonalise(const at::Tensor& direction, Precision precision);

}  // namespace isograd::reference
