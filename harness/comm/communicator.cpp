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
  constexpr std::array names = {"all_reduce", "all_gather", "reduce_scatter", "exchange", "all_to_all"};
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

Handle Communicator::all_to_all(const at::Tensor& output, const std::vector<PeerRows>& arriving,
                                const at::Tensor& input, const std::vector<PeerRows>& leaving) {
  require_contiguous(output, Operation::AllToAll);
  require_contiguous(input, Operation::AllToAll);
  Call call{Operation::AllToAll, output, input};
  std::array<std::vector<at::Tensor>, 2> own;  // Arriving, and leaving.
  for (const bool send : {false, true}) {
    for (const auto& [peer, rows] : send ? leaving : arriving) {
      if (peer < 0 || peer >= size()) fail("all_to_all over {} ranks has a block for rank {}", size(), peer);
      const at::Tensor block = (send ? input : output).narrow(0, rows.begin, rows.size());
      if (block.numel() == 0) continue;
      peer == rank() ? own.at(size_t{send}).push_back(block) : call.transfers.push_back({send, peer, block});
    }
  }
  if (!std::ranges::equal(own[0], own[1], {}, &at::Tensor::sizes, &at::Tensor::sizes))
    fail("in all_to_all, rank {} sends itself other blocks than it expects", rank());
  Handle work = size() == 1 ? finished_work() : issue(call);
  for (size_t i = 0; i < own[0].size(); ++i) own[0][i].copy_(own[1][i]);
  return work;
}

Handle Communicator::all_to_all(const at::Tensor& output, const at::Tensor& input) {
  std::vector<PeerRows> blocks;
  for (int peer = 0; peer < size(); ++peer) blocks.push_back({peer, {peer, peer + 1}});
  return all_to_all(output, blocks, input, blocks);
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
