#pragma once

#include <functional>

#include "reference/random.hpp"

namespace isograd {

struct PassTokens {
  int pass;
  int64_t own;     ///< Tokens of this pass that count to the loss.
  int64_t global;  ///< The same of the whole global batch.
};

struct MaskDraw {
  uint64_t seed;
  reference::MaskBlock block;
};

/// The engine's small decisions that are neither in the plan nor in the communicator. These are the right ones.
class Policies {
 public:
  virtual ~Policies() = default;

  /// What a token's loss weighs. Every token weighs the same, and gradients are then summed, never averaged.
  virtual double loss_weight(const PassTokens& tokens) { return 1 / static_cast<double>(tokens.global); }

  /// Which mask a block of values gets.
  virtual MaskDraw dropout_draw(MaskDraw own) { return own; }

  /// Ends a row-parallel projection. Every rank holds the whole bias, so it is added after the sum.
  virtual at::Tensor sum_and_bias(const at::Tensor& partial, const at::Tensor& bias,
                                  const std::function<at::Tensor(const at::Tensor&)>& sum) {
    return sum(partial).add_(bias);
  }
};

}  // namespace isograd
