#pragma once

#include "harness/parallel/context.hpp"

namespace isograd {

/// A rank's master shards, and the whole working copies that it computes with. Up to ZeRO-2 those always exist.
/// Under ZeRO-3, which is FSDP, a unit's exist only from gather to release.
class ParameterStore {
 public:
  explicit ParameterStore(const Context& context);

  /// This rank's tensor-parallel block, once its gather has ended. Undefined if the model has no such parameter.
  at::Tensor weight(const std::string& name);
  /// The same for a weight in fp8.
  reference::Quantised quantised(const std::string& name);
  const at::Tensor& master(int bucket) const { return masters_[bucket]; }

  void gather(int unit);
  void release(int unit);

  /// Starts to bring a bucket's working copy up to date with its master shards.
  void publish(int bucket);
  /// In fp8, it must come between a change of the master weights and the next gather or publication. All ranks call it.
  void rescale();
  /// Rescales and publishes all buckets, and waits.
  void publish_all();
  void wait_all();

  int64_t bytes() const;

 private:
  at::Tensor empty_working(int bucket) const;
  /// This rank's shard, as it is gathered.
  at::Tensor in_working_format(int bucket) const;
  void wait(int bucket);

  const Context& context_;
  std::vector<at::Tensor> masters_;
  std::vector<at::Tensor> working_;
  std::vector<Handle> arriving_;
  // In fp8, for each of the model's parameters.
  at::Tensor scales_;
  at::Tensor shard_scales_;
};

}  // namespace isograd
