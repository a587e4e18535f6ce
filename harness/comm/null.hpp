#pragma once

#include "harness/comm/communicator.hpp"

namespace isograd {

/// A rank whose calls move nothing and end at once: what a layout would cost with no communication. The numbers are
/// wrong. What it would receive is a copy of its own part, or zero, since garbage could be slow to compute with.
class NullCommunicator : public Communicator {
 public:
  NullCommunicator(int rank, int size) : rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  void progress() override {}

  CommunicatorPtr subgroup(const std::string& /*name*/, const std::vector<int>& ranks) override {
    return std::make_shared<NullCommunicator>(std::ranges::find(ranks, rank_) - ranks.begin(), ranks.size());
  }

  Handle issue(const Call& call) override {
    if (call.operation == Operation::AllGather) call.output.view({size_, -1}).copy_(call.input.flatten().clone());
    if (call.operation == Operation::ReduceScatter) call.output.view(-1).copy_(call.input.view({size_, -1})[rank_]);
    for (const PeerTransfer& transfer : call.transfers) {
      if (!transfer.send) transfer.tensor.zero_();
    }
    return finished_work();
  }

 private:
  int rank_;
  int size_;
};

}  // namespace isograd
