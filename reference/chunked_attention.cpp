#include "reference/chunked_attention.hpp"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "harness/support/slices.hpp"

namespace isograd::reference {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A chunk's queries, and the keys and values that they see.
variable_list inputs_of(const variable_list& qkv, Range chunk) {
  return {qkv[0].narrow(2, chunk.begin, chunk.size()), qkv[1].narrow(2, 0, chunk.end), qkv[2].narrow(2, 0, chunk.end)};
}

at::Tensor attend(const variable_list& inputs, const at::Tensor& starts) {
  const at::Tensor& q = inputs[0];
  const at::Tensor& k = inputs[1];
  const int64_t queries = q.size(2);
  const int64_t keys = k.size(2);
  // The heads that share a key head count as more queries of it.
  const at::Tensor grouped = q.reshape({q.size(0), k.size(1), -1, q.size(3)}) / std::sqrt(q.size(3));
  const at::Tensor future = at::ones({queries, keys}, q.options().dtype(at::kBool)).triu(keys - queries + 1);
  const at::Tensor hidden =
      future | (at::arange(keys, starts.options()) < starts.narrow(1, keys - queries, queries).unsqueeze(2));
  const at::Tensor weights = at::matmul(grouped, k.transpose(2, 3))
                                 .masked_fill_(hidden.unsqueeze(1).repeat({1, 1, q.size(1) / k.size(1), 1}), -INFINITY)
                                 .softmax(-1);
  return at::matmul(weights, inputs[2]).view(q.sizes());
}

struct ChunkedAttention : torch::autograd::Function<ChunkedAttention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                            const at::Tensor& starts, int64_t queries) {
    context->save_for_backward({q, k, v, starts});
    context->saved_data["queries"] = queries;
    at::Tensor mixed = at::empty_like(q);
    for (const Range& chunk : parts_of({0, q.size(2)}, queries))
      mixed.narrow(2, chunk.begin, chunk.size()).copy_(attend(inputs_of({q, k, v}, chunk), starts));
    return mixed;
  }

  static variable_list backward(AutogradContext* context, const variable_list& of_mixed) {
    const variable_list qkv = context->get_saved_variables();
    variable_list sums = {at::zeros_like(qkv[0]), at::zeros_like(qkv[1]), at::zeros_like(qkv[2]), {}, {}};
    for (const Range& chunk : parts_of({0, qkv[0].size(2)}, context->saved_data["queries"].toInt())) {
      variable_list leaves = inputs_of(qkv, chunk);
      for (at::Tensor& leaf : leaves) leaf = leaf.detach().requires_grad_();
      const c10::AutoGradMode differentiable(true);
      const variable_list gradients =
          torch::autograd::grad({attend(leaves, qkv[3])}, leaves, {of_mixed[0].narrow(2, chunk.begin, chunk.size())});
      const variable_list targets = inputs_of(sums, chunk);
      for (size_t i = 0; i < targets.size(); ++i) targets[i].add_(gradients[i]);
    }
    return sums;
  }
};

}  // namespace

at::Tensor chunked_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, const at::Tensor& starts,
                             int64_t queries) {
  return ChunkedAttention::apply(q, k, v, starts, queries);
}

}  // namespace isograd::reference
