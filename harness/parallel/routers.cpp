#include "harness/parallel/routers.hpp"

#include <ranges>

#include "reference/layers.hpp"

namespace isograd {

void Routers::begin_step() {
  const ModelDims& dims = context_.model.dims;
  chosen_.clear();
  if (dims.has_experts())
    own_counts_ = at::zeros({dims.layers, dims.experts.count}, context_.master().dtype(at::kLong));
}

at::Tensor Routers::choose(const SegmentSpec& segment, const Pass& pass, const at::Tensor& logits) {
  at::Tensor& chosen = chosen_[segment.prefix][pass.tokens.pass];
  if (chosen.defined()) return chosen;
  chosen = reference::choose_experts(context_.model.dims, logits, segment.layer, pass.step);
  own_counts_[segment.layer].add_(at::bincount(chosen.flatten(), {}, own_counts_.size(1)));
  tokens_[pass.tokens.pass] = pass.tokens.ids;
  return chosen;
}

void Routers::count() {
  counts_ = own_counts_.clone();
  counting_ = context_.group(context_.plan.balance).all_reduce(counts_);
}

at::Tensor Routers::balanced_counts(const SegmentSpec& segment) const {
  counting_->wait();
  return context_.policies->balanced_counts(own_counts_, counts_)[segment.layer];
}

at::Tensor Routers::slopes(const SegmentSpec& segment, const Pass& pass) const {
  const Workload& workload = context_.workload;
  const at::Tensor counts = balanced_counts(segment).to(at::kDouble);
  const at::Tensor shares = counts * workload.model.experts.top_k / counts.sum();
  // The tp ranks' gradients are summed, and each has all of this one.
  const auto copies = static_cast<double>(workload.batch * workload.seq_len * context_.plan.tp.size());
  return (shares * (reference::balance_slope(context_.model) * pass.emphasis / copies)).to(context_.dtypes.master);
}

void Routers::hand_over(Choices& choices) {
  const auto joined = [](const std::map<int, at::Tensor>& passes) {
    const auto parts = std::views::values(passes);
    return at::cat(std::vector(parts.begin(), parts.end()));
  };
  for (const auto& [prefix, passes] : chosen_) choices["experts/" + prefix] = joined(passes);
  if (chosen_.empty()) return;
  choices["tokens"] = joined(tokens_);
  for (const SegmentSpec& segment : context_.model.segments) {
    if (context_.workload.balances() && chosen_.contains(segment.prefix))
      choices["counts/" + segment.prefix] = balanced_counts(segment);
  }
}

}  // namespace isograd
