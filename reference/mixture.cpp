// The model's mixture of experts.

#include "reference/model.hpp"

namespace isograd::reference {

at::Tensor Model::route(const SegmentSpec& spec, const at::Tensor& logits, const Rows& rows) const {
  const ModelDims& dims = workload.model;
  const int64_t all_tokens = workload.batch * workload.seq_len;
  const auto own = [&](const at::Tensor& all) { return all.narrow(0, rows.tokens.begin, rows.tokens.size()); };
  Routing& routing = (*rows.routings)[spec.prefix];
  if (!routing.experts.defined())
    routing = {at::empty({all_tokens, dims.experts.top_k}, at::kLong), at::empty({all_tokens}, at::kDouble)};
  if (!routing.shares.defined()) {
    const at::Tensor values = logits.detach().cpu().to(at::kDouble);
    at::Tensor chosen = choose_experts(dims, values, spec.layer, rows.step);
    if (const auto given = rows.anchors->experts.find(spec.prefix); given != rows.anchors->experts.end())
      chosen = at::where(own(given->second).ge(0), own(given->second), chosen);
    const at::Tensor passed_over =
        values.scatter(1, chosen, -INFINITY).narrow(1, 0, dims.open_experts(spec.layer, rows.step)).amax(1);
    own(routing.regrets)
        .copy_((passed_over - values.gather(1, chosen).amin(1)).masked_fill_(passed_over.isneginf(), 0));
    own(routing.experts).copy_(chosen);
  } else if (workload.balances() && logits.requires_grad()) {
    const at::Tensor& groups = rows.anchors->balanced_with;
    const at::Tensor shares = groups.defined() ? routing.shares.index_select(0, own(groups)) : routing.shares;
    const at::Tensor slopes =
        shares.to(master()) * rows.emphasis * (balance_slope(architecture) / static_cast<double>(all_tokens));
    const at::Tensor of_logits = at::_softmax_backward_data(slopes, logits.detach().softmax(1), 1, dtypes.master);
    logits.register_hook([of_logits](const at::Tensor& gradient) { return gradient + of_logits; });
  }
  return expert_weights(dims, logits, own(routing.experts).to(setting.device));
}

at::Tensor Model::mixture(const SegmentSpec& spec, const Tensors& weights, const at::Tensor& normed,
                          const Rows& rows) const {
  const ExpertDims& dims = workload.model.experts;
  const at::Tensor x = normed.to(dtypes.master);
  const auto scores = [&](const char* router) { return x.mm(as_sent(weights.at(spec.prefix + router)).t()); };
  const auto compute = [&](int64_t index, const at::Tensor& places) {
    const SegmentSpec expert = spec.expert(index);
    const at::Tensor tokens = places + rows.tokens.begin;
    const at::Tensor input = x.index_select(0, places.to(setting.device)).to(dtypes.working);
    const at::Tensor hidden = Core::activate(project(weights, expert.inputs, input, tokens, *rows.anchors));
    return project(weights, {expert.prefix + ".out"}, hidden, tokens, *rows.anchors).front().to(dtypes.master);
  };
  const at::Tensor gates = route(spec, scores(".router.weight"), rows).reshape({-1, 1});
  const at::Tensor chosen =
      rows.routings->at(spec.prefix).experts.narrow(0, rows.tokens.begin, rows.tokens.size()).flatten();
  at::Tensor sum = dims.shared_ffn > 0
                       ? compute(dims.count, at::arange(x.size(0))) * scores(".shared_router.weight").sigmoid()
                       : at::zeros_like(x);
  for (int64_t index = 0; index < dims.count; ++index) {
    const at::Tensor choices = chosen.eq(index).nonzero().flatten();
    if (choices.numel() == 0) continue;
    const at::Tensor places = choices.div(dims.top_k, "floor");
    sum.index_add_(0, places.to(setting.device),
                   compute(index, places) * gates.index_select(0, choices.to(setting.device)));
  }
  return sum;
}

}  // namespace isograd::reference
