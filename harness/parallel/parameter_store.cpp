#include "harness/parallel/parameter_store.hpp"

#include "harness/support/error.hpp"
#include "reference/weights.hpp"

namespace isograd {

ParameterStore::ParameterStore(const Context& context)
    : context_(context), masters_(context.buckets.size()), working_(masters_.size()), arriving_(masters_.size()) {
  for (int i = 0; i < std::ssize(masters_); ++i) {
    const Bucket& bucket = *context.buckets[i];
    if (context.plan.layout.zero < 3) working_[i] = empty_working(i);
    const bool shares_memory = working_[i].defined() && !bucket.low_precision;
    masters_[i] = shares_memory ? cut(working_[i], bucket.shard) : at::empty({bucket.shard.size()}, context.master());
    masters_[i].zero_();
    for_each_owned(bucket, [&](const Slot& slot, Range of_slot, Range of_shard) {
      const ParameterSpec& spec = context.model.parameters[slot.parameter];
      cut(masters_[i], of_shard).copy_(reference::initial_values(context.workload, spec, slot.box, of_slot));
    });
  }
  publish_all();
}

at::Tensor ParameterStore::empty_working(int bucket) const {
  const Bucket& plan = *context_.buckets[bucket];
  return at::empty({plan.size},
                   context_.master().dtype(plan.low_precision ? context_.dtypes.working : context_.dtypes.master));
}

at::Tensor ParameterStore::weight(const std::string& name) {
  if (!context_.holds(name)) return {};
  const auto& [bucket, slot] = context_.locate(name);
  if (!working_[bucket].defined()) fail("{} is used while its unit is not gathered", name);
  wait(bucket);
  return Context::view(working_[bucket], *slot);
}

void ParameterStore::gather(int unit) {
  const Range buckets = context_.unit_buckets[unit];
  for (auto i = static_cast<int>(buckets.begin); i < buckets.end; ++i) {
    working_[i] = empty_working(i);
    arriving_[i] =
        context_.group(context_.buckets[i]->shards).all_gather(working_[i], masters_[i].to(working_[i].scalar_type()));
  }
}

void ParameterStore::release(int unit) {
  const Range buckets = context_.unit_buckets[unit];
  for (auto i = static_cast<int>(buckets.begin); i < buckets.end; ++i) {
    wait(i);
    working_[i].reset();
  }
}

void ParameterStore::publish(int bucket) {
  if (context_.plan.layout.zero == 3) return;
  const at::Tensor own = cut(working_[bucket], context_.buckets[bucket]->shard);
  if (context_.buckets[bucket]->low_precision) own.copy_(masters_[bucket]);
  arriving_[bucket] = context_.group(context_.buckets[bucket]->shards).all_gather(working_[bucket], own);
}

void ParameterStore::publish_all() {
  for (int i = 0; i < std::ssize(masters_); ++i) publish(i);
  wait_all();
}

void ParameterStore::wait(int bucket) {
  if (arriving_[bucket]) std::exchange(arriving_[bucket], nullptr)->wait();
}

void ParameterStore::wait_all() {
  for (int i = 0; i < std::ssize(masters_); ++i) wait(i);
}

int64_t ParameterStore::bytes() const {
  std::vector<at::Tensor> all = masters_;
  append(all, working_);
  return storage_bytes(all);
}

}  // namespace isograd
