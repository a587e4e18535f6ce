#pragma once

#include <map>

#include "harness/parallel/tensor_parallel.hpp"

namespace isograd {

/// Holds the tensors between segments, whether the next segment is on this stage or another, and moves them.
class Pipeline {
 public:
  explicit Pipeline(const Context& context) : context_(context) {}

  void put(const Boundary& boundary, at::Tensor tensor);
  /// Waits for the tensor if it is on its way from another stage.
  at::Tensor take(const Boundary& boundary);
  void exchange(const std::vector<Message>& messages);
  /// Waits until the last send is received.
  void finish();

 private:
  const Context& context_;
  std::map<Boundary, Arriving> tensors_;
  Handle latest_ = finished_work();
};

}  // namespace isograd
