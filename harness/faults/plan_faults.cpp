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

bool plant_in_plan(const std::string& fault, RankPlan& plan) {
  static const std::map<std::string, void (*)(RankPlan&)> edits = {
      {"same-batch", same_batch},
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
