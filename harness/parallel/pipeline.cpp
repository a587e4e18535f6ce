#include "harness/parallel/pipeline.hpp"

#include "harness/support/error.hpp"

namespace isograd {

void Pipeline::put(const Boundary& boundary, at::Tensor tensor) {
  tensors_[boundary] = {std::move(tensor), finished_work()};
}

at::Tensor Pipeline::take(const Boundary& boundary) {
  const auto node = tensors_.extract(boundary);
  if (node.empty())
    fail("the program uses a tensor of segment {} in pass {} before it exists", boundary.segment, boundary.pass);
  return node.mapped().get();
}

void Pipeline::exchange(const std::vector<Message>& messages) {
  std::vector<PeerTransfer> transfers;
  for (const auto& [send, stage, boundary] : messages) {
    const int64_t tokens = context_.plan.tokens(boundary.pass);
    const Shape shape = {context_.plan.local_tokens(tokens).size(), context_.model.dims.hidden};
    transfers.push_back(
        {send, stage, send ? take(boundary) : at::empty(shape, context_.master().dtype(context_.stream))});
  }
  latest_ = context_.group(context_.plan.pp).exchange(transfers);
  for (size_t i = 0; i < messages.size(); ++i) {
    if (!messages[i].send) tensors_[messages[i].tensor] = {transfers[i].tensor, latest_};
  }
}

void Pipeline::finish() {
  latest_->wait();
  if (!tensors_.empty()) fail("the program left {} tensors unused", tensors_.size());
}

}  // namespace isograd
