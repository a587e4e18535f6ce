#include <map>

#include "harness/faults/faults.hpp"

namespace isograd {
namespace {

template <class Edit>
void edit_buckets(RankPlan& plan, Edit edit) {
  for (Unit& unit : plan.units) std::ranges::for_each(unit.buckets, edit);
}

/// Leaves out of a group the ranks that differ from this one along the axis, and says whether there were any.
bool drop_axis(Group& group, const RankPlan& plan, Axis axis) {
  const Mesh mesh(plan.layout);
  return std::erase_if(group.ranks, [&](int rank) { return mesh.index(rank, axis) != mesh.index(plan.rank, axis); }) >
         0;
}

template <Axis Unsummed>
void copies_unsynced(RankPlan& plan) {
  edit_buckets(plan, [&](Bucket& bucket) {
    if (drop_axis(bucket.copies, plan, Unsummed)) bucket.copies.name += '-' + spec_of(Unsummed).name;
  });
}

void experts_not_averaged(RankPlan& plan) {
  edit_buckets(plan, [&](Bucket& bucket) { bucket.scale *= bucket.of_experts ? plan.layout.ep : 1; });
}

/// The routers share a bucket with whatever else is summed over tp, so each gets one of its own first.
void router_gradients_local(RankPlan& plan, const Architecture& model) {
  for (Unit& unit : plan.units) {
    std::vector<Bucket> buckets;
    for (const Bucket& bucket : unit.buckets) {
      Bucket routers = bucket;
      const auto is_router = [&](const Slot& slot) { return model.parameters[slot.parameter].role == Role::Router; };
      std::erase_if(buckets.emplace_back(bucket).slots, is_router);
      std::erase_if(routers.slots, std::not_fn(is_router));
      if (routers.slots.empty()) continue;
      if (drop_axis(routers.copies, plan, Axis::Tp)) routers.copies.name += '-' + spec_of(Axis::Tp).name;
      buckets.push_back(std::move(routers));
    }
    unit.buckets = std::move(buckets);
  }
}

void same_batch(RankPlan& plan) {
  const int64_t first = plan.rows.front().begin;
  for (Range& rows : plan.rows) rows = {rows.begin - first, rows.end - first};
}

void clip_per_stage(RankPlan& plan) { drop_axis(plan.norm, plan, Axis::Pp); }

void clip_counts_replicas(RankPlan& plan) {
  const Mesh mesh(plan.layout);
  plan.norm.ranks = mesh.group(plan.rank, mesh.axes()).ranks;
}

void decay_flattened(RankPlan& plan) {
  edit_buckets(plan, [](Bucket& bucket) {
    for (Slot& slot : bucket.slots) slot.decays = true;
  });
}

void send_before_receive(RankPlan& plan) {
  std::vector<Instruction> program;
  for (const Instruction& instruction : plan.program) {
    if (instruction.op != Op::Exchange) program.push_back(instruction);
    for (const bool send : {true, false}) {
      for (const Message& message : instruction.messages) {
        if (message.send == send) program.push_back({.op = Op::Exchange, .messages = {message}});
      }
    }
  }
  plan.program = std::move(program);
}

}  // namespace

bool plant_in_plan(const std::string& fault, EngineSetup& setup) {
  RankPlan& plan = setup.plan;
  if (fault == "router-grads-local") {
    router_gradients_local(plan, Architecture(setup.workload.model));
    return true;
  }
  static const std::map<std::string, void (*)(RankPlan&)> edits = {
      {"same-batch", same_batch},
      {"experts-not-averaged", experts_not_averaged},
      {"replicas-unsynced", copies_unsynced<Axis::Replicate>},
      {"norm-grads-local", copies_unsynced<Axis::Tp>},
      {"tied-unsynced", copies_unsynced<Axis::Pp>},
      {"clip-counts-replicas", clip_counts_replicas},
      {"clip-per-stage", clip_per_stage},
      {"decay-flattened", decay_flattened},
      {"send-before-receive", send_before_receive}};
  if (edits.contains(fault)) edits.at(fault)(plan);
  return edits.contains(fault);
}

}  // namespace isograd
