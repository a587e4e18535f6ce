#include <map>

#include "harness/faults/faults.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

/// Stands between the engine and a group: it is given the group's name, the real group, and the call.
using Tamper = std::function<Handle(const std::string&, Communicator&, const Call&)>;

class Tampered : public ForwardingCommunicator {
 public:
  Tampered(const CommunicatorPtr& inner, std::string name, std::shared_ptr<Tamper> tamper)
      : ForwardingCommunicator(inner), real_(*inner), name_(std::move(name)), tamper_(std::move(tamper)) {}

  CommunicatorPtr subgroup(const std::string& name, const std::vector<int>& ranks) override {
    return std::make_shared<Tampered>(real_.subgroup(name, ranks), name, tamper_);
  }

  Handle issue(const Call& call) override { return (*tamper_)(name_, real_, call); }

 private:
  Communicator& real_;
  std::string name_;
  std::shared_ptr<Tamper> tamper_;
};

bool is_on_shards(const std::string& group, const Call& call, Operation operation) {
  return group.starts_with(spec_of(Axis::Shard).name) && call.operation == operation;
}

Tamper scaled_per_stage(const RankPlan& plan) {
  std::vector<std::vector<Message>> exchanges;
  for (const Instruction& instruction : plan.program) {
    if (instruction.op == Op::Exchange) exchanges.push_back(instruction.messages);
  }
  return [exchanges, count = plan.layout.microbatches, next = size_t{0}](const std::string& group, Communicator& real,
                                                                         const Call& call) mutable {
    if (group == spec_of(Axis::Pp).name) {
      const std::vector<Message>& messages = exchanges[next++ % exchanges.size()];
      for (size_t i = 0; i < messages.size(); ++i) {
        if (messages[i].send && messages[i].tensor.gradient) call.transfers[i].tensor.div_(count);
      }
    }
    return real.issue(call);
  };
}

/// Each rank's gradient shard starts one element later for each shard before it, as if those had been padded.
Tamper shard_padding() {
  return [](const std::string& group, Communicator& real, const Call& call) {
    Handle work = real.issue(call);
    if (is_on_shards(group, call, Operation::ReduceScatter)) {
      work->wait();
      call.output.copy_(call.output.roll(-real.rank()));
    }
    return work;
  };
}

/// Each gather delivers the other ranks' shards of the gather before it.
Tamper stale_gather() {
  return [held = std::map<const void*, at::Tensor>()](const std::string& group, Communicator& real,
                                                      const Call& call) mutable {
    if (!is_on_shards(group, call, Operation::AllGather)) return real.issue(call);
    const at::Tensor own = call.input.clone();
    const at::Tensor fresh = at::empty_like(call.output);
    real.all_gather(fresh, own)->wait();
    const at::Tensor stale = std::exchange(held[call.output.data_ptr()], fresh);
    call.output.copy_(stale.defined() ? stale : fresh);
    call.input.copy_(own);
    return finished_work();
  };
}

/// The numbers stay right, as they do in DDP without no_sync(): only the traffic grows.
Tamper sync_every_microbatch(const RankPlan& plan) {
  return [passes = plan.layout.passes()](const std::string& group, Communicator& real, const Call& call) {
    const bool reduces_gradients =
        group.starts_with(spec_of(Axis::Replicate).name) && call.operation == Operation::AllReduce;
    for (int pass = 1; reduces_gradients && pass < passes; ++pass) real.all_reduce(call.input.clone());
    return real.issue(call);
  };
}

Tamper skipped_collective(const RankPlan& plan) {
  return [skips = plan.rank == plan.layout.world_size() - 1](const std::string& group, Communicator& real,
                                                             const Call& call) mutable {
    return is_on_shards(group, call, Operation::ReduceScatter) && std::exchange(skips, false) ? finished_work()
                                                                                              : real.issue(call);
  };
}

/// NCCL ends a send once it is buffered, and has eight slots for a peer. A real model's activations overflow them. A
/// tiny one's would not, and the stages would not hang, so each goes in more pieces than there are slots.
Tamper overflow_send_buffers() {
  return [](const std::string&, Communicator& real, const Call& call) {
    Call pieces = call;
    pieces.transfers.clear();
    for (const auto& [send, peer, tensor] : call.transfers) {
      for (const at::Tensor& piece : tensor.view(-1).chunk(16)) pieces.transfers.push_back({send, peer, piece});
    }
    return real.issue(pieces);
  };
}

Tamper reduce_in_bf16() {
  return [](const std::string& group, Communicator& real, const Call& call) {
    const bool is_on_replicas =
        group.starts_with(spec_of(Axis::Replicate).name) && call.operation == Operation::AllReduce;
    if (!is_on_replicas && !is_on_shards(group, call, Operation::ReduceScatter)) return real.issue(call);
    const at::Tensor input = call.input.to(at::kBFloat16);
    const at::Tensor output = is_on_replicas ? input : at::empty_like(call.output, at::kBFloat16);
    real.issue({call.operation, output, input})->wait();
    call.output.copy_(output);
    return finished_work();
  };
}

Tamper tamper_for(const std::string& fault, const RankPlan& plan) {
  if (fault == "scaled-per-stage") return scaled_per_stage(plan);
  if (fault == "reduce-in-bf16") return reduce_in_bf16();
  if (fault == "shard-padding") return shard_padding();
  if (fault == "stale-gather") return stale_gather();
  if (fault == "sync-every-microbatch") return sync_every_microbatch(plan);
  if (fault == "skipped-collective") return skipped_collective(plan);
  if (fault == "send-before-receive") return overflow_send_buffers();
  return nullptr;
}

}  // namespace

CommunicatorPtr with_flipped_bit(const CommunicatorPtr& world) {
  const Tamper flip = [armed = world->rank() + 1 == world->size()](const std::string&, Communicator& real,
                                                                   const Call& call) mutable {
    Handle work = real.issue(call);
    if (call.operation == Operation::AllReduce && std::exchange(armed, false)) {
      work->wait();
      call.output.view(at::kInt)[-1].bitwise_xor_(1);
    }
    return work;
  };
  return std::make_shared<Tampered>(world, "world", std::make_shared<Tamper>(flip));
}

CommunicatorPtr with_slow_link(const CommunicatorPtr& world) {
  const Tamper delay = [](const std::string&, Communicator& real, const Call& call) {
    const at::Tensor& carried = call.is_pairwise() ? call.transfers.front().tensor : call.input;
    // It spins, as a rank does that waits for a real link.
    for (const double end = seconds_now() + static_cast<double>(carried.nbytes()) / 20e6; seconds_now() < end;)
      continue;
    return real.issue(call);
  };
  return std::make_shared<Tampered>(world, "world", std::make_shared<Tamper>(delay));
}

bool plant_in_communicator(const std::string& fault, EngineSetup& setup) {
  const auto tamper = std::make_shared<Tamper>(tamper_for(fault, setup.plan));
  if (*tamper) setup.world = std::make_shared<Tampered>(setup.world, "world", tamper);
  return static_cast<bool>(*tamper);
}

}  // namespace isograd
