#pragma once

#include "harness/parallel/layer_ops.hpp"

namespace isograd {

/// One segment's work on one pass. It lives from forward to backward, and holds what backward needs.
class SegmentRun {
 public:
  virtual ~SegmentRun() = default;

  /// The embedding takes no input. The head returns each token's loss.
  virtual at::Tensor forward(const at::Tensor& input) = 0;
  /// The head takes no gradient, and the embedding returns none.
  virtual at::Tensor backward(const at::Tensor& gradient, Deferred* deferred) = 0;
};

std::unique_ptr<SegmentRun> start_segment(const LayerOps& ops, const SegmentSpec& spec, const Pass& pass);
/// For a segment of experts.
std::unique_ptr<SegmentRun> start_mixture(const LayerOps& ops, const SegmentSpec& spec, const Pass& pass);

}  // namespace isograd
