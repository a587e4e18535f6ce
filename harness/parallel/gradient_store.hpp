#pragma once

#include <unordered_set>

#include "harness/parallel/context.hpp"

namespace isograd {

/// Accumulates gradients in flat buckets, and reduces each unit while backward goes on: a reduce-scatter over the
/// shard axis (ZeRO, FSDP), then an all-reduce over the shard's copies (DDP, HSDP, tied weights, norms under sp).
/// From ZeRO-2 on, a whole bucket exists only from its first gradient to the end of its reduce-scatter.
/// Buckets are not cleared between steps: a step's first product overwrites its slot.
class GradientStore {
 public:
  explicit GradientStore(const Context& context);

  void begin_step();
  bool trains(const std::string& name) const;
  /// Where to add the gradient of this rank's block of a trained parameter.
  at::Tensor accumulator(const std::string& name);
  /// Adds a · b there.
  void add_product(const std::string& name, const at::Tensor& a, const at::Tensor& b);

  void reduce(int unit);
  /// Ends the sums, and takes the loss scale off.
  void finish(double loss_scale);

  /// Reduced, after finish(). Undefined for a frozen bucket.
  const at::Tensor& shard(int bucket) const { return shards_[bucket]; }
  int64_t bytes() const;

 private:
  const at::Tensor& whole(int bucket);
  /// Marks the location's slots as written in this step, and says whether they were not yet.
  bool claim(const Context::Location& location);
  /// Zeroes the padding, and the slots that got no gradient.
  void complete(int bucket);
  void end_scatters();
  void sum_copies(int bucket);

  const Context& context_;
  std::vector<at::Tensor> wholes_;
  std::vector<at::Tensor> shards_;
  std::vector<std::pair<int, Handle>> scattering_;
  std::vector<Handle> summing_;
  std::unordered_set<const Slot*> written_;
};

}  // namespace isograd
