#pragma once

#include "harness/parallel/context_parallel.hpp"

namespace isograd {

/// Makes this rank's passes of a step.
class Loader {
 public:
  Loader(const Context& context, const ContextParallel& cp);

  std::vector<Pass> passes(int step, double loss_scale) const;

 private:
  const Context& context_;
  const ContextParallel& cp_;
  reference::Dataset data_;
  at::Tensor cos_;  ///< [seq_len, head_dim / 2]
  at::Tensor sin_;
};

}  // namespace isograd
