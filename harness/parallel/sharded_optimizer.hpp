#pragma once

#include "harness/parallel/gradient_store.hpp"
#include "harness/parallel/parameter_store.hpp"

namespace isograd {

/// Clips by the global norm, and updates this rank's shards with LibTorch's fused kernels. It has state for those
/// shards alone, which is ZeRO-1.
class ShardedOptimizer {
 public:
  ShardedOptimizer(const Context& context, ParameterStore& parameters, const GradientStore& gradients);

  /// Returns false if the loss scaler has it skip the update.
  bool step(double lr);

  Progress progress;

  /// Of the latest step, before clipping: an fp64 scalar on the device.
  const at::Tensor& norm() const { return norm_; }
  /// Undefined if the optimizer or the bucket has none.
  const at::Tensor& first_moment(int bucket) const { return first_[bucket]; }
  const at::Tensor& second_moment(int bucket) const { return second_[bucket]; }
  int64_t bytes() const { return storage_bytes(first_) + storage_bytes(second_); }

 private:
  at::Tensor own_squares() const;
  at::Tensor global_norm(const at::Tensor& squares) const;
  /// Each matrix's direction is gathered whole, and a rank orthogonalises those of which it updates a part.
  void update_by_muon(int bucket, double lr);
  at::Tensor whole_matrix(const at::Tensor& block, const ParameterSpec& spec) const;
  void update(int bucket, bool decays, double lr, const at::Tensor& count, const std::optional<at::Tensor>& divisor);

  const Context& context_;
  ParameterStore& parameters_;
  const GradientStore& gradients_;
  std::vector<at::Tensor> first_;
  std::vector<at::Tensor> second_;
  at::Tensor norm_;
};

}  // namespace isograd
