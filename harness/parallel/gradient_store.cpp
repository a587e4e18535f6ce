#include "harness/parallel/gradient_store.hpp"

namespace isograd {

GradientStore::GradientStore(const Context& context)
    : context_(context), wholes_(context.buckets.size()), shards_(wholes_.size()) {
  for (int i = 0; i < std::ssize(shards_); ++i) {
    const Bucket& bucket = *context.buckets[i];
    if (!bucket.trainable) continue;
    shards_[i] = bucket.is_scattered ? at::zeros({bucket.shard.size()}, context.master()) : cut(whole(i), bucket.shard);
  }
}

const at::Tensor& GradientStore::whole(int bucket) {
  if (!wholes_[bucket].defined()) wholes_[bucket] = at::empty({context_.buckets[bucket]->size}, context_.master());
  return wholes_[bucket];
}

void GradientStore::begin_step() { written_.clear(); }

bool GradientStore::trains(const std::string& name) const {
  return context_.holds(name) && context_.buckets[context_.locate(name).bucket]->trainable;
}

bool GradientStore::claim(const Context::Location& location) {
  bool fresh = false;
  for (const Slot& slot : context_.buckets[location.bucket]->slots) {
    if (slot.place.overlap(location.slot->place).size() > 0) fresh = written_.insert(&slot).second;
  }
  return fresh;
}

at::Tensor GradientStore::accumulator(const std::string& name) {
  const Context::Location& location = context_.locate(name);
  const at::Tensor sum = Context::view(whole(location.bucket), *location.slot);
  return claim(location) ? sum.zero_() : sum;
}

void GradientStore::add_product(const std::string& name, const at::Tensor& a, const at::Tensor& b) {
  using Into = kernels::Kernels::Into;
  const Context::Location& location = context_.locate(name);
  const at::Tensor sum = Context::view(whole(location.bucket), *location.slot);
  context_.kernels.multiply(sum, claim(location) ? Into::Set : Into::Add, a, b);
}

void GradientStore::complete(int bucket) {
  int64_t done = 0;
  const auto zero_until = [&](int64_t end) {
    if (end > done) cut(whole(bucket), {done, end}).zero_();
  };
  for (const Slot& slot : context_.buckets[bucket]->slots) {
    if (!written_.contains(&slot)) continue;
    zero_until(slot.place.begin);
    done = slot.place.end;
  }
  zero_until(context_.buckets[bucket]->size);
}

void GradientStore::reduce(int unit) {
  // One unit's scatter at a time bounds the whole buckets that are alive.
  end_scatters();
  bool scatters = false;
  const Range buckets = context_.unit_buckets[unit];
  for (auto i = static_cast<int>(buckets.begin); i < buckets.end; ++i) {
    if (!context_.buckets[i]->trainable) continue;
    complete(i);
    Communicator& group = context_.group(context_.buckets[i]->shards);
    scatters = scatters || group.size() > 1;
    scattering_.emplace_back(i, group.reduce_scatter(shards_[i], whole(i)));
  }
  if (!scatters) end_scatters();
}

void GradientStore::end_scatters() {
  for (const auto& [bucket, work] : std::exchange(scattering_, {})) {
    work->wait();
    if (context_.buckets[bucket]->is_scattered) wholes_[bucket].reset();
    if (!context_.buckets[bucket]->spans_stages) sum_copies(bucket);
  }
}

void GradientStore::sum_copies(int bucket) {
  summing_.push_back(context_.group(context_.buckets[bucket]->copies).all_reduce(shards_[bucket]));
}

void GradientStore::finish(double loss_scale) {
  end_scatters();
  // Any earlier, the last stage would issue this sum before a send that the first stage needs in order to join it.
  for (int i = 0; i < std::ssize(shards_); ++i) {
    if (context_.buckets[i]->spans_stages && context_.buckets[i]->trainable) sum_copies(i);
  }
  for (const Handle& work : std::exchange(summing_, {})) work->wait();
  for (int i = 0; i < std::ssize(shards_); ++i) {
    const double factor = context_.buckets[i]->scale / loss_scale;
    if (shards_[i].defined() && factor != 1) shards_[i].mul_(factor);
  }
}

int64_t GradientStore::bytes() const {
  std::vector<at::Tensor> all = shards_;
  append(all, wholes_);
  return storage_bytes(all);
}

}  // namespace isograd
