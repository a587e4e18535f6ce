#pragma once

#include "harness/parallel/context.hpp"

namespace isograd {

/// A tensor that a collective is still filling.
struct Arriving {
  at::Tensor tensor;
  Handle work;

  const at::Tensor& get() const {
    work->wait();
    return tensor;
  }
};

/// Megatron's two operators. Inside a segment every rank has all tokens and some features. Between segments it has
/// all features, and all tokens or, with sp, its own part of them. Each operator is the other's backward.
class TensorParallel {
 public:
  explicit TensorParallel(const Context& context)
      : context_(context), plan_(context.plan), group_(context.group(context.plan.tp)) {}

  /// Into a segment: from this rank's tokens to all `tokens` of the pass.
  Arriving enter(const at::Tensor& local, int64_t tokens) const;
  /// Out of a segment: from partial sums for all tokens, which it may overwrite, to the sums for this rank's.
  Arriving leave(const at::Tensor& partial) const;

  /// Each token's loss, which is 0 where its target is ignored. `logits` are for the vocabulary from `first` on, so no
  /// rank ever holds all of them. They are replaced by the gradient of `weight` times the losses' sum.
  at::Tensor cross_entropy(const at::Tensor& logits, int64_t first, const at::Tensor& targets, double weight) const;

 private:
  const Context& context_;
  const RankPlan& plan_;
  Communicator& group_;
};

/// Some entries of a vector, with zeros for those that lie in sp's padding.
inline at::Tensor padded_cut(const at::Tensor& values, Range range) {
  return cut(at::constant_pad_nd(values, {0, std::max<int64_t>(0, range.end - values.size(0))}), range);
}

/// Token ids as rows of one rank's slice of the vocabulary.
struct VocabularySlice {
  VocabularySlice(const at::Tensor& ids, int64_t first, int64_t size);

  at::Tensor rows;   ///< [tokens]; any valid row where the token is another rank's.
  at::Tensor owned;  ///< [tokens, 1], bool.
};

}  // namespace isograd
