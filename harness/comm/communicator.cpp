#include "harness/comm/communicator.hpp"

#include <array>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

class Finished : public Work {
  void wait() override {}
};

void require_contiguous(const at::Tensor& tensor, Operation operation) {
  if (!tensor.is_contiguous()) fail("{} needs contiguous tensors", operation_name(operation));
}

}  // namespace

Handle finished_work() { return std::make_shared<Finished>(); }

const char* operation_name(Operation operation) {
  constexpr std::array names = {"all_reduce", "all_gather", "reduce_scatter", "exchange"};
  return names.at(static_cast<size_t>(operation));
}

Handle Communicator::all_reduce(const at::Tensor& tensor, Reduction reduction) {
  require_contiguous(tensor, Operation::AllReduce);
  return size() == 1 ? finished_work() : issue({Operation::AllReduce, tensor, tensor, reduction});
}

Handle Communicator::all_gather(const at::Tensor& whole, const at::Tensor& shard) {
  return collective({Operation::AllGather, whole, shard}, whole, shard);
}

Handle Communicator::reduce_scatter(const at::Tensor& shard, const at::Tensor& whole) {
  return collective({Operation::ReduceScatter, shard, whole}, whole, shard);
}

Handle Communicator::collective(const Call& call, const at::Tensor& whole, const at::Tensor& shard) {
  require_contiguous(whole, call.operation);
  require_contiguous(shard, call.operation);
  if (whole.numel() != shard.numel() * size() || whole.scalar_type() != shard.scalar_type()) {
    fail("{} over {} ranks got a shard of {} {} and a whole of {} {}", operation_name(call.operation), size(),
         shard.numel(), at::toString(shard.scalar_type()), whole.numel(), at::toString(whole.scalar_type()));
  }
  if (size() > 1) return issue(call);
  if (call.output.data_ptr() != call.input.data_ptr()) call.output.view(-1).copy_(call.input.view(-1));
  return finished_work();
}

Handle Communicator::exchange(std::vector<PeerTransfer> transfers) {
  for (const PeerTransfer& transfer : transfers) {
    require_contiguous(transfer.tensor, Operation::Exchange);
    if (transfer.peer < 0 || transfer.peer >= size() || transfer.peer == rank()) {
      fail("rank {} of {} cannot exchange with rank {}", rank(), size(), transfer.peer);
    }
  }
  return issue({.operation = Operation::Exchange, .transfers = std::move(transfers)});
}

}  // namespace isograd
