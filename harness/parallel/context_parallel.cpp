#include "harness/parallel/context_parallel.hpp"

namespace isograd {

using kernels::Kernels;

ContextParallel::ContextParallel(const Context& context)
    : context_(context),
      group_(context.group(context.plan.cp)),
      is_ring_(context.plan.layout.ring && group_.size() > 1) {
  std::vector<at::Tensor> all;
  for (int rank = 0; rank < group_.size(); ++rank)
    all.push_back(reference::indices_of(context.plan.layout.positions(rank, context.workload.seq_len)));
  positions_ = at::stack(all);
}

at::Tensor ContextParallel::own_part(const at::Tensor& rows) const {
  return (group_.size() == 1 ? rows : rows.index_select(1, positions_[group_.rank()])).flatten().to(context_.device);
}

std::vector<at::Tensor> ContextParallel::visible_keys(const at::Tensor& starts) const {
  if (!context_.model.dims.has_attention() || !(is_ring_ || context_.workload.packing)) return {};
  const at::Tensor queries = is_ring_ ? positions_[group_.rank()] : at::arange(starts.size(1));
  const at::Tensor firsts = starts.index_select(1, queries);
  std::vector<at::Tensor> turns;
  for (int turn = 0; turn < (is_ring_ ? group_.size() : 1); ++turn) {
    // A rank's positions ascend, so those of its keys that a query sees are one run.
    const at::Tensor keys = is_ring_ ? positions_[(group_.rank() + group_.size() - turn) % group_.size()] : queries;
    const at::Tensor ends = at::searchsorted(keys, queries, /*out_int32=*/true, /*right=*/true).expand_as(firsts);
    turns.push_back(
        at::stack({at::searchsorted(keys, firsts, /*out_int32=*/true), ends}, 2).view({-1, 2}).to(context_.device));
  }
  return turns;
}

Arriving ContextParallel::pass_on(const at::Tensor& tensor) const {
  const at::Tensor arrived = at::empty_like(tensor);
  return {arrived, group_.exchange({{true, (group_.rank() + 1) % group_.size(), tensor},
                                    {false, (group_.rank() + group_.size() - 1) % group_.size(), arrived}})};
}

ContextParallel::Attended ContextParallel::attend_in_turns(const std::vector<at::Tensor>& qkv,
                                                           const std::vector<at::Tensor>& visible,
                                                           int64_t length) const {
  const int64_t head_dim = context_.model.dims.head_dim();
  const auto [wide, working] = context_.dtypes;
  const auto by_head = [=](const at::Tensor& x) { return x.view({x.size(0), -1, head_dim}); };
  // Calls `visit(turn, part)` while the next turn's keys are on their way.
  const auto go_round = [=, this](bool is_backward, const std::function<void(size_t, const Kernels::KeyPart&)>& visit) {
    const at::Tensor q = qkv[0].to(wide);
    const at::Tensor own = at::cat({qkv[1], qkv[2]}, 1);
    Arriving next{own, finished_work()};
    for (size_t turn = 0; turn < visible.size(); ++turn) {
      const at::Tensor arrived = next.get();
      if (turn + 1 < visible.size()) next = pass_on(arrived);
      const std::vector<at::Tensor> kv =
          (is_backward ? context_.policies->keys_in_backward(own, arrived) : arrived).to(wide).chunk(2, 1);
      visit(turn, {q, kv[0], kv[1], visible[turn], length, head_dim});
    }
  };
  const Shape heads = {qkv[0].size(0), qkv[0].size(1) / head_dim};
  const Kernels::Softmax softmax{at::zeros(qkv[0].sizes(), context_.master()),
                                 at::full(heads, std::numeric_limits<float>::lowest(), context_.master()),
                                 at::zeros(heads, context_.master())};
  go_round(false, [&](size_t /*turn*/, const Kernels::KeyPart& part) { context_.kernels.attend(softmax, part); });
  by_head(softmax.output).div_(softmax.sums.unsqueeze(2));

  const auto backward = [=, this](const at::Tensor& of_output) {
    const at::Tensor gradient = of_output.to(wide);
    const at::Tensor means = by_head(gradient * softmax.output).sum(2);
    const at::Tensor of_q = at::zeros_like(softmax.output);
    at::Tensor of_own;
    // A rank's keys pick up a gradient at each other rank, and the last hands the sum home.
    Arriving travelling;
    go_round(true, [&](size_t turn, const Kernels::KeyPart& part) {
      const at::Tensor sum = at::zeros({part.k.size(0), 2 * part.k.size(1)}, context_.master());
      const std::vector<at::Tensor> of_kv = sum.chunk(2, 1);
      context_.kernels.attend_backward({of_q, of_kv[0], of_kv[1]}, part, softmax, gradient, means);
      if (turn == 0) of_own = sum;
      if (turn > 0) travelling = pass_on(turn > 1 ? sum.add_(travelling.get()) : sum);
    });
    const std::vector<at::Tensor> of_kv =
        (visible.size() > 1 ? of_own.add_(travelling.get()) : of_own).to(working).chunk(2, 1);
    return std::vector{of_q.to(working), of_kv[0], of_kv[1]};
  };
  return {softmax.output.to(working), backward};
}

std::vector<at::Tensor> ContextParallel::to_heads(const std::vector<at::Tensor>& tensors) const {
  const int64_t length = positions_.size(1);
  std::vector<at::Tensor> by_rank;
  Shape widths;
  for (const at::Tensor& x : tensors) {
    widths.push_back(by_rank.emplace_back(x.view({x.size(0), group_.size(), -1}).transpose(0, 1)).size(2));
  }
  const at::Tensor leaving = at::cat(by_rank, 2).contiguous();  // [cp, tokens, features]
  const at::Tensor arrived = at::empty_like(leaving);
  group_.all_to_all(arrived, leaving)->wait();
  const at::Tensor rows = arrived.unflatten(1, {-1, length}).transpose(0, 1).flatten(1, 2);
  return rows.index_select(1, positions_.flatten().argsort().to(context_.device))
      .flatten(0, 1)
      .split_with_sizes(widths, 1);
}

std::vector<at::Tensor> ContextParallel::to_positions(const std::vector<at::Tensor>& tensors) const {
  const at::Tensor rows = at::cat(tensors, 1)
                              .unflatten(0, {-1, positions_.numel()})
                              .index_select(1, positions_.flatten().to(context_.device));
  const at::Tensor leaving = rows.unflatten(1, positions_.sizes()).transpose(0, 1).contiguous().flatten(1, 2);
  const at::Tensor arrived = at::empty_like(leaving);
  group_.all_to_all(arrived, leaving)->wait();
  std::vector<at::Tensor> results;
  for (int64_t first = 0; const at::Tensor& x : tensors) {
    results.push_back(arrived.narrow(2, first, x.size(1)).transpose(0, 1).contiguous().flatten(1));
    first += x.size(1);
  }
  return results;
}

ContextParallel::Attended ContextParallel::attend(const std::vector<at::Tensor>& qkv, const Pass& pass) const {
  if (is_ring_) return attend_in_turns(qkv, pass.visible, positions_.size(1));
  const auto of_whole_rows = [&](const std::vector<at::Tensor>& inputs) {
    const int64_t seq_len = context_.workload.seq_len;
    return pass.visible.empty()
               ? context_.kernels.attention(inputs[0], inputs[1], inputs[2], seq_len, context_.model.dims.head_dim())
               : attend_in_turns(inputs, pass.visible, seq_len);
  };
  if (group_.size() == 1) return of_whole_rows(qkv);
  Attended inner = of_whole_rows(to_heads(qkv));
  return {to_positions({inner.output}).front(),
          [this, backward = std::move(inner.backward)](const at::Tensor& gradient) {
            return to_positions(backward(to_heads({gradient}).front()));
          }};
}

}  // namespace isograd
