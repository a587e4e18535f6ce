#include "harness/parallel/parameter_store.hpp"

#include "harness/support/error.hpp"
#include "reference/weights.hpp"

namespace isograd {

ParameterStore::ParameterStore(const Context& context)
    : context_(context), masters_(context.buckets.size()), working_(masters_.size()), arriving_(masters_.size()) {
  for (int i = 0; i < std::ssize(masters_); ++i) {
    const Bucket& bucket = *context.buckets[i];
    if (!bucket.is_gathered) working_[i] = empty_working(i);
    const bool shares_memory = working_[i].defined() && bucket.format == Format::Master;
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
  const at::ScalarType wide = plan.format == Format::Working ? context_.dtypes.working : context_.dtypes.master;
  // Neither MPI nor every NCCL has a type for fp8.
  return at::empty({plan.size}, context_.master().dtype(plan.format == Format::Fp8 ? at::kByte : wide));
}

at::Tensor ParameterStore::in_working_format(int bucket) const {
  const Bucket& plan = *context_.buckets[bucket];
  if (plan.format != Format::Fp8) return masters_[bucket].to(working_[bucket].scalar_type());
  at::Tensor bytes = at::zeros_like(masters_[bucket], at::kByte);
  for_each_owned(plan, [&](const Slot& slot, Range /*of_slot*/, Range of_shard) {
    cut(bytes, of_shard)
        .copy_(
            reference::quantise(cut(masters_[bucket], of_shard), reference::fp8_forward, shard_scales_[slot.parameter])
                .values.view(at::kByte));
  });
  return bytes;
}

void ParameterStore::rescale() {
  if (context_.workload.precision != Precision::Fp8) return;
  const at::Tensor own = at::zeros({std::ssize(context_.model.parameters)}, context_.master());
  for (int i = 0; i < std::ssize(masters_); ++i) {
    if (context_.buckets[i]->format != Format::Fp8) continue;
    for_each_owned(*context_.buckets[i], [&](const Slot& slot, Range /*of_slot*/, Range of_shard) {
      own[slot.parameter].copy_(cut(masters_[i], of_shard).abs().max());
    });
  }
  const at::Tensor largest = own.clone();
  context_.group(context_.plan.norm).all_reduce(largest, Reduction::Max)->wait();
  scales_ = reference::scale_for(largest, reference::fp8_forward);
  shard_scales_ = reference::scale_for(context_.policies->fp8_ranges(own, largest), reference::fp8_forward);
}

reference::Quantised ParameterStore::quantised(const std::string& name) {
  return {weight(name).view(reference::fp8_forward), scales_[context_.locate(name).slot->parameter]};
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
    if (!context_.buckets[i]->is_gathered) continue;
    working_[i] = empty_working(i);
    arriving_[i] = context_.group(context_.buckets[i]->shards).all_gather(working_[i], in_working_format(i));
  }
}

void ParameterStore::release(int unit) {
  const Range buckets = context_.unit_buckets[unit];
  for (auto i = static_cast<int>(buckets.begin); i < buckets.end; ++i) {
    wait(i);
    if (context_.buckets[i]->is_gathered) working_[i].reset();
  }
}

void ParameterStore::publish(int bucket) {
  const Format format = context_.buckets[bucket]->format;
  if (context_.buckets[bucket]->is_gathered) return;
  const at::Tensor own = cut(working_[bucket], context_.buckets[bucket]->shard);
  if (format != Format::Master) own.copy_(format == Format::Fp8 ? in_working_format(bucket) : masters_[bucket]);
  arriving_[bucket] = context_.group(context_.buckets[bucket]->shards).all_gather(working_[bucket], own);
}

void ParameterStore::publish_all() {
  rescale();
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
