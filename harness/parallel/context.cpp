#include "harness/parallel/context.hpp"

#include <set>

namespace isograd {

Context::Context(EngineSetup setup)
    : EngineSetup(std::move(setup)),
      model(workload.model),
      dtypes(reference::dtypes_of(workload.precision)),
      stream(workload.bf16_messages ? dtypes.working : dtypes.master),
      kernels(kernels::kernels_for(device, workload.precision, plain_kernels)) {
  for (const Unit& unit : plan.units) {
    unit_buckets.push_back({std::ssize(buckets), std::ssize(buckets) + std::ssize(unit.buckets)});
    for (const Bucket& bucket : unit.buckets) {
      for (const Slot& slot : bucket.slots) {
        locations_[model.parameters[slot.parameter].name] = {static_cast<int>(buckets.size()), &slot};
      }
      buckets.push_back(&bucket);
    }
  }
  for (const auto& [name, group] : plan.groups()) groups_[name] = world->subgroup(name, group->ranks);
  for (const int segment : plan.segments) {
    const SegmentSpec& spec = model.segments[segment];
    for (const char* suffix : {".weight", ".bias"}) join_inputs(spec, suffix);
    for (int64_t index = 0; index < std::ssize(spec.experts); ++index) join_inputs(spec.expert(index), ".weight");
  }
}

void Context::join_inputs(const SegmentSpec& segment, const char* suffix) {
  if (segment.inputs.empty() || !holds(segment.inputs.front() + suffix)) return;
  const Location first = locate(segment.inputs.front() + suffix);
  // Each has a scale of its own.
  if (buckets[first.bucket]->format == Format::Fp8) return;
  Slot whole = *first.slot;
  for (size_t i = 1; i < segment.inputs.size(); ++i) {
    const auto& [bucket, slot] = locate(segment.inputs[i] + suffix);
    if (bucket != first.bucket || slot->place.begin != whole.place.end) return;
    whole.place.end = slot->place.end;
    whole.box.extent[0] += slot->box.extent[0];
  }
  locations_[joint(segment, suffix)] = {first.bucket, &joints_.emplace_back(std::move(whole))};
}

at::Tensor Context::view(const at::Tensor& bucket, const Slot& slot) {
  return cut(bucket, slot.place).view(slot.box.extent);
}

int64_t storage_bytes(const std::vector<at::Tensor>& tensors) {
  std::set<const void*> seen;
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && seen.insert(tensor.storage().data()).second)
      bytes += static_cast<int64_t>(tensor.storage().nbytes());
  }
  return bytes;
}

}  // namespace isograd
