#include "harness/parallel/context.hpp"

#include <set>

namespace isograd {

Context::Context(EngineSetup setup)
    : EngineSetup(std::move(setup)), model(workload.model), dtypes(reference::dtypes_of(workload.precision)) {
  // By name, which gives all ranks one order in which to connect.
  std::map<std::string, const Group*> wanted;
  for (const Group* group : {&plan.pp, &plan.shard, &plan.tp, &plan.norm}) wanted[group->name] = group;
  for (const Unit& unit : plan.units) {
    unit_buckets.push_back({std::ssize(buckets), std::ssize(buckets) + std::ssize(unit.buckets)});
    for (const Bucket& bucket : unit.buckets) {
      for (const Slot& slot : bucket.slots) {
        locations_[model.parameters[slot.parameter].name] = {static_cast<int>(buckets.size()), &slot};
      }
      buckets.push_back(&bucket);
      wanted[bucket.copies.name] = &bucket.copies;
    }
  }
  for (const auto& [name, group] : wanted) groups_[name] = world->subgroup(name, group->ranks);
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
