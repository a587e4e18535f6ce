#pragma once

#include <ATen/ATen.h>

#include <memory>
#include <string>
#include <vector>

#include "harness/support/range.hpp"

namespace isograd {

/// A call in flight. Its tensors must not be touched until wait() returns, but may be dropped at any time.
class Work {
 public:
  virtual ~Work() = default;
  /// Later computation sees the result. On a GPU this may order the streams and not block the host.
  virtual void wait() = 0;
};

using Handle = std::shared_ptr<Work>;

/// Work that has nothing left to do.
Handle finished_work();

enum class Operation { AllReduce, AllGather, ReduceScatter, Exchange, AllToAll };
enum class Reduction { Sum, Max };

const char* operation_name(Operation operation);

struct PeerTransfer {
  bool send;
  int peer;
  at::Tensor tensor;
};

/// Rows of a tensor that go to one rank, or come from it.
struct PeerRows {
  int peer;
  Range rows;
};

struct Call {
  Operation operation;
  at::Tensor output = {};
  at::Tensor input = {};
  Reduction reduction = Reduction::Sum;
  std::vector<PeerTransfer> transfers = {};

  /// A backend makes its transfers, as one group. NCCL has no other all-to-all with uneven counts.
  bool is_pairwise() const { return operation == Operation::Exchange || operation == Operation::AllToAll; }
};

/// A group of ranks. Every backend keeps NCCL's rules, so that what would hang on GPUs hangs on CPUs too: a group's
/// calls run one after another, transfers match by order alone, and a send lasts until it is received.
/// Tensors must be contiguous. A shard may be the caller's own part of the whole tensor.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// The members, and only they, call this, in the same order as their other subgroup calls. `ranks` ascend.
  virtual std::shared_ptr<Communicator> subgroup(const std::string& name, const std::vector<int>& ranks) = 0;

  /// Moves the calls of all groups on, and throws if one has failed. Call it between pieces of computation.
  virtual void progress() = 0;

  /// For backends and wrappers. Users call the functions below, which check their tensors.
  virtual Handle issue(const Call& call) = 0;

  Handle all_reduce(const at::Tensor& tensor, Reduction reduction = Reduction::Sum);
  Handle all_gather(const at::Tensor& whole, const at::Tensor& shard);
  Handle reduce_scatter(const at::Tensor& shard, const at::Tensor& whole);
  /// Blocks may be of any size, or empty, and a pair of ranks may have several, which match by order.
  Handle all_to_all(const at::Tensor& output, const std::vector<PeerRows>& arriving, const at::Tensor& input,
                    const std::vector<PeerRows>& leaving);
  /// Row r of the input goes to rank r, and row r of the output comes from it.
  Handle all_to_all(const at::Tensor& output, const at::Tensor& input);
  /// Sends and receives that make progress together.
  Handle exchange(std::vector<PeerTransfer> transfers);
  Handle send(const at::Tensor& tensor, int peer) { return exchange({{true, peer, tensor}}); }
  Handle receive(const at::Tensor& tensor, int peer) { return exchange({{false, peer, tensor}}); }

 private:
  Handle collective(const Call& call, const at::Tensor& whole, const at::Tensor& shard);
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

/// Passes everything on. Wrappers override what they change.
class ForwardingCommunicator : public Communicator {
 public:
  explicit ForwardingCommunicator(CommunicatorPtr inner) : inner_(std::move(inner)) {}

  int rank() const override { return inner_->rank(); }
  int size() const override { return inner_->size(); }
  CommunicatorPtr subgroup(const std::string& name, const std::vector<int>& ranks) override {
    return inner_->subgroup(name, ranks);
  }
  void progress() override { inner_->progress(); }
  Handle issue(const Call& call) override { return inner_->issue(call); }

 private:
  CommunicatorPtr inner_;
};

}  // namespace isograd
