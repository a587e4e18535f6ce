#pragma once

#include "harness/parallel/pass.hpp"
#include "harness/parallel/tensor_parallel.hpp"

namespace isograd {

/// Attention where each of the cp ranks has some positions of every row. In a ring, keys and values go from rank to
/// rank, and each *turn* adds one rank's to a running softmax. By all-to-all, the ranks trade their positions for some
/// heads of the whole rows, and back.
class ContextParallel {
 public:
  explicit ContextParallel(const Context& context);

  /// From [rows, seq_len] to this rank's tokens, flat and on the device.
  at::Tensor own_part(const at::Tensor& rows) const;
  /// Pass::visible, from the whole rows' starts of documents.
  std::vector<at::Tensor> visible_keys(const at::Tensor& starts) const;

  using Attended = kernels::Kernels::Attended;
  Attended attend(const std::vector<at::Tensor>& qkv, const Pass& pass) const;

 private:
  /// With one turn, nothing moves.
  Attended attend_in_turns(const std::vector<at::Tensor>& qkv, const std::vector<at::Tensor>& visible,
                           int64_t length) const;
  Arriving pass_on(const at::Tensor& tensor) const;
  /// From all heads of this rank's tokens to some heads of all, and back.
  std::vector<at::Tensor> to_heads(const std::vector<at::Tensor>& tensors) const;
  std::vector<at::Tensor> to_positions(const std::vector<at::Tensor>& tensors) const;

  const Context& context_;
  Communicator& group_;
  bool is_ring_;
  at::Tensor positions_;  ///< [cp, row length]: each rank's. On the CPU.
};

}  // namespace isograd
