#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "harness/kernels/kernels.hpp"
#include "harness/parallel/engine.hpp"
#include "reference/precision.hpp"

namespace isograd {

/// What all parts of one rank's engine read, and none changes.
class Context : public EngineSetup {
 public:
  /// Connects to every group of the plan.
  explicit Context(EngineSetup setup);

  struct Location {
    int bucket;
    const Slot* slot;
  };

  Communicator& group(const Group& group) const { return *groups_.at(group.name); }
  bool holds(const std::string& parameter) const { return locations_.contains(parameter); }
  const Location& locate(const std::string& parameter) const { return locations_.at(parameter); }
  /// The name of a segment's input weights, or biases, as one tensor. It is held if they lie end to end in a bucket.
  static std::string joint(const SegmentSpec& segment, const char* suffix) {
    return segment.prefix + ".inputs" + suffix;
  }
  /// A slot's block within a whole bucket.
  static at::Tensor view(const at::Tensor& bucket, const Slot& slot);

  at::TensorOptions master() const { return at::dtype(dtypes.master).device(device); }

  Architecture model;
  reference::Dtypes dtypes;
  at::ScalarType stream;  ///< Of the tensors between segments and their gradients, and so of tp's and pp's messages.
  const kernels::Kernels& kernels;
  std::vector<const Bucket*> buckets;  ///< Of all units, in order.
  std::vector<Range> unit_buckets;     ///< Each unit's indices into `buckets`.

 private:
  void join_inputs(const SegmentSpec& segment, const char* suffix);

  std::deque<Slot> joints_;
  std::map<std::string, CommunicatorPtr> groups_;
  std::unordered_map<std::string, Location> locations_;
};

inline at::Tensor cut(const at::Tensor& tensor, const Range& range) {
  return tensor.narrow(0, range.begin, range.size());
}

inline at::Tensor cut(const at::Tensor& matrix, const Box& box) {
  return matrix.narrow(0, box.offset[0], box.extent[0]).narrow(1, box.offset[1], box.extent[1]);
}

/// Calls `visit(slot, part of the slot, part of the shard)` for each slot that reaches into this rank's shard.
template <class Visit>
void for_each_owned(const Bucket& bucket, Visit visit) {
  for (const Slot& slot : bucket.slots) {
    const Range owned = slot.place.overlap(bucket.shard);
    const auto from = [&](int64_t origin) { return Range{owned.begin - origin, owned.end - origin}; };
    if (owned.size() > 0) visit(slot, from(slot.place.begin), from(bucket.shard.begin));
  }
}

/// The size of the distinct storages behind the defined tensors.
int64_t storage_bytes(const std::vector<at::Tensor>& tensors);

}  // namespace isograd
