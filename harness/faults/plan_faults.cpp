#include <map>

#include "harness/faults/faults.hpp"

namespace isograd {
namespace {

template <class Edit>
void edit_buckets(RankPlan& plan, Edit edit) {
  for (Unit& unit : plan.units) std::ranges::for_each(unit.buckets, edit);
}

/// Leaves out of a bucket's copies those that differ from this rank along the axis.
void drop_axis(Bucket& bucket, const RankPlan& plan, Axis axis) {
  const Mesh mesh(plan.layout);
  const auto dropped = std::erase_if(bucket.copies.ranks,
                                     [&](int rank) { return mesh.index(rank, axis) != mesh.index(plan.rank, axis); });
  if (dropped > 0) bucket.copies.name += cat('-', axis_name(axis));
}

void same_batch(RankPlan& plan) {
  const int64_t first = plan.rows.front().begin;
  for (Range& rows : plan.rows) rows = {rows.begin - first, rows.end - first};
}

void replicas_unsynced(RankPlan& plan) {
  edit_buckets(plan, [&](Bucket& bucket) { drop_axis(bucket, plan, Axis::Replicate); });
}

void norm_grads_local(RankPlan& plan) {
  edit_buckets(plan, [&](Bucket& bucket) { drop_axis(bucket, plan, Axis::Tp); });
}

void tied_unsynced(RankPlan& plan) {
  edit_buckets(plan, [&](Bucket& bucket) { drop_axis(bucket, plan, Axis::Pp); });
}

void clip_per_stage(RankPlan& plan) {
  plan.norm.ranks = Mesh(plan.layout).group(plan.rank, {Axis::Shard, Axis::Tp}).ranks;
}

void clip_counts_replicas(RankPlan& plan) {
  plan.norm.ranks = Mesh(plan.layout).group(plan.rank, {all_axes.begin(), all_axes.end()}).ranks;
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
  static const std::map<std::string, void (*)(RankPlan&)> edits = {{"same-batch", same_batch},
                                                                   {"replicas-unsynced", replicas_unsynced},
                                                                   {"norm-grads-local", norm_grads_local},
                                                                   {"tied-unsynced", tied_unsynced},
                                                                   {"clip-counts-replicas", clip_counts_replicas},
                                                                   {"clip-per-stage", clip_per_stage},
                                                                   {"decay-flattened", decay_flattened},
                                                                   {"send-before-receive", send_before_receive}};
  if (edits.contains(fault)) edits.at(fault)(plan);
  return edits.contains(fault);
}

}  // namespace isograd
