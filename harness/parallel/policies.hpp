#pragma once

#include <functional>

#include "harness/plan/rank_plan.hpp"
#include "reference/data.hpp"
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

  /// Sees a pass's whole rows. Targets, positions and documents are all made before the rows are cut.
  virtual void before_cut(const reference::Batch& /*rows*/) {}
  /// The keys and values of a turn of the ring's backward pass.
  virtual at::Tensor keys_in_backward(const at::Tensor& /*own*/, const at::Tensor& arrived) { return arrived; }

  /// The counts of tokens by which the experts are balanced.
  virtual at::Tensor balanced_counts(const at::Tensor& /*own*/, const at::Tensor& of_batch) { return of_batch; }
  /// What reaches the router through the experts' weights.
  virtual at::Tensor gate_gradients(const at::Tensor& gradients) { return gradients; }
  /// What comes back from the experts. `local` are the rows of this rank's own.
  virtual at::Tensor returned_gradients(const at::Tensor& gradients, Range /*local*/) { return gradients; }
  /// Whether a rank whose experts have this many tokens takes part in backward's all-to-all.
  virtual bool joins_backward(int64_t /*tokens*/) { return true; }

  /// What the squares of this rank's experts' gradients add to those of the norm.
  virtual at::Tensor expert_squares(const at::Tensor& own) { return own; }
  /// The gradients have lost the loss scale already.
  virtual at::Tensor norm_to_clip_by(const at::Tensor& norm, double /*loss_scale*/) { return norm; }
  virtual bool overflows(const at::Tensor& /*own_squares*/, const at::Tensor& norm) {
    return !std::isfinite(norm.item<double>());
  }
  /// What Muon orthogonalises. This rank updates `own` of the flattened `block`.
  virtual at::Tensor muon_input(const at::Tensor& whole, const Box& /*block*/, Range /*own*/) { return whole; }
  /// The largest magnitudes by which this rank's shards are scaled to fp8, for each parameter.
  virtual at::Tensor fp8_ranges(const at::Tensor& /*of_shards*/, const at::Tensor& of_wholes) { return of_wholes; }
};

}  // namespace isograd
