#include "harness/parallel/expert_parallel.hpp"

namespace isograd {

Dispatch::Dispatch(const Context& context, const at::Tensor& chosen)
    : context_(context), group_(context.group(context.plan.ep)) {
  const int64_t experts = context.model.dims.experts.count;
  const at::Tensor all = chosen.new_empty({group_.size(), experts});
  const Handle sharing = group_.all_gather(all, at::bincount(chosen.flatten(), {}, experts));
  order_ = chosen.flatten().argsort(/*stable=*/true);
  sources_ = order_.div(chosen.size(1), "floor");
  places_ =
      at::empty_like(order_).scatter_(0, order_, at::arange(order_.size(0), order_.options())).view(chosen.sizes());
  sharing->wait();
  const at::Tensor on_host = all.cpu();
  const auto counts = on_host.accessor<int64_t, 2>();
  const auto add = [](std::vector<PeerRows>& blocks, int64_t peer, int64_t count) {
    const int64_t first = blocks.empty() ? 0 : blocks.back().rows.end;
    blocks.push_back({static_cast<int>(peer), {first, first + count}});
  };
  const Range own = context.plan.experts;
  for (int64_t expert = 0; expert < experts; ++expert)
    add(of_tokens_, expert / own.size(), counts[group_.rank()][expert]);
  for (int64_t expert = own.begin; expert < own.end; ++expert) {
    for (int peer = 0; peer < group_.size(); ++peer) add(of_experts_, peer, counts[peer][expert]);
  }
}

at::Tensor Dispatch::collect(const at::Tensor& sorted, const at::Tensor& weights) const {
  const at::Tensor bags = at::arange(0, places_.numel(), places_.size(1), places_.options());
  return std::get<0>(at::embedding_bag(sorted.to(context_.dtypes.master), places_.flatten(), bags,
                                       /*scale_grad_by_freq=*/false, /*mode=*/0, /*sparse=*/false,
                                       weights.defined() ? std::optional(weights.flatten()) : std::nullopt));
}

Range Dispatch::rows_of(int64_t expert) const {
  const int64_t first = (expert - context_.plan.experts.begin) * group_.size();
  return {of_experts_[first].rows.begin, of_experts_[first + group_.size() - 1].rows.end};
}

Range Dispatch::local_rows() const {
  return {of_tokens_[context_.plan.experts.begin].rows.begin, of_tokens_[context_.plan.experts.end - 1].rows.end};
}

Arriving Dispatch::move(const at::Tensor& rows, const std::vector<PeerRows>& from,
                        const std::vector<PeerRows>& to) const {
  if (group_.size() == 1) return {rows, finished_work()};
  Shape shape = rows.sizes().vec();
  shape[0] = to.back().rows.end;
  const at::Tensor arrived = rows.new_empty(shape);
  return {arrived, group_.all_to_all(arrived, to, rows, from)};
}

}  // namespace isograd
