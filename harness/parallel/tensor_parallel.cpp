#include "harness/parallel/tensor_parallel.hpp"

#include "reference/data.hpp"

namespace isograd {

Arriving TensorParallel::enter(const at::Tensor& local, int64_t tokens) const {
  if (!plan_.layout.sp) return {local, finished_work()};
  const at::Tensor padded = at::empty({local.size(0) * group_.size(), local.size(1)}, local.options());
  return {cut(padded, {0, tokens}), group_.all_gather(padded, local)};
}

Arriving TensorParallel::leave(const at::Tensor& partial) const {
  if (!plan_.layout.sp) return {partial, group_.all_reduce(partial)};
  // Padding is zero, so in backward it adds nothing to any gradient.
  const int64_t part = plan_.local_tokens(partial.size(0)).size();
  const int64_t padding = part * group_.size() - partial.size(0);
  const at::Tensor local = at::empty({part, partial.size(1)}, partial.options());
  return {local,
          group_.reduce_scatter(local, padding > 0 ? at::constant_pad_nd(partial, {0, 0, 0, padding}) : partial)};
}

at::Tensor TensorParallel::cross_entropy(const at::Tensor& logits, int64_t first, const at::Tensor& targets,
                                         double weight) const {
  const at::ScalarType master = context_.dtypes.master;
  const VocabularySlice slice(targets, first, logits.size(1));
  const at::Tensor largest = logits.amax(1, /*keepdim=*/true).to(master);
  group_.all_reduce(largest, Reduction::Max)->wait();
  const at::Tensor own_target = (logits.gather(1, slice.rows.unsqueeze(1)) - largest) * slice.owned;
  const at::Tensor sums =
      at::stack({context_.kernels.sum_exponentials(logits, largest), own_target});  // [2, tokens, 1]
  group_.all_reduce(sums)->wait();

  const at::Tensor counted = targets.ne(reference::ignored_target).unsqueeze(1).to(master);
  context_.kernels.logit_gradients(logits, largest, sums[0], counted * weight, (targets - first).unsqueeze(1));
  return ((sums[0].log() - sums[1]) * counted).squeeze(1);
}

VocabularySlice::VocabularySlice(const at::Tensor& ids, int64_t first, int64_t size) {
  const at::Tensor shifted = ids - first;
  rows = shifted.clamp(0, size - 1);
  owned = rows.eq(shifted).unsqueeze(1);
}

}  // namespace isograd
