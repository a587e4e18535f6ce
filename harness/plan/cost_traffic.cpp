#include "harness/plan/cost_model.hpp"

namespace isograd {
namespace {

class TrafficModel : CostModel {
 public:
  using CostModel::CostModel;

  PredictedTraffic predict() {
    for (const Instruction& instruction : plan_.program) {
      if (instruction.op == Op::Gather) gather(plan_.units[instruction.target], true);
      if (instruction.op == Op::Reduce) reduce(plan_.units[instruction.target]);
      if (instruction.op == Op::Forward || instruction.op == Op::Backward) segment(instruction);
      for (const Message& message : instruction.messages) {
        const int64_t bytes = plan_.local_tokens(tokens(message.tensor.pass)).size() * model_.dims.hidden * stream_;
        traffic_.payloads[message.send ? "pp/send" : "pp/receive"] += bytes;
        if (message.send) traffic_.bytes_sent += static_cast<double>(bytes);
      }
    }
    add(plan_.norm, "all_gather", int64_t{8} * plan_.norm.size());
    if (plan_.layout.zero < 3) {
      for (const Unit& unit : plan_.units) gather(unit, false);
    }
    return traffic_;
  }

 private:
  int64_t tokens(int pass) const { return plan_.rows[pass].size() * workload_.seq_len; }

  void add(const Group& group, const std::string& operation, int64_t bytes) {
    if (group.size() == 1) return;
    traffic_.payloads[group.name + "/" + operation] += bytes;
    const double laps = operation == "all_reduce" ? 2 : 1;
    traffic_.bytes_sent += laps * static_cast<double>(bytes) * (group.size() - 1) / group.size();
  }

  void gather(const Unit& unit, bool frozen_too) {
    for (const Bucket& bucket : unit.buckets) {
      if (frozen_too || bucket.trainable)
        add(bucket.shards, "all_gather", bucket.size * (bucket.low_precision ? working_ : master_));
    }
  }

  void reduce(const Unit& unit) {
    for (const Bucket& bucket : unit.buckets) {
      if (!bucket.trainable) continue;
      add(bucket.shards, "reduce_scatter", bucket.size * master_);
      add(bucket.copies, "all_reduce", bucket.shard.size() * master_);
    }
  }

  /// Megatron's pattern: one sum where a split region ends, in each direction. Under sp each sum is a
  /// reduce-scatter, each region starts with a gather, and backward gathers the region's input again.
  void segment(const Instruction& instruction) {
    const bool sp = plan_.layout.sp;
    const int64_t count = tokens(instruction.pass);
    const int64_t values = round_up(count, sp ? plan_.tp.size() : 1) * model_.dims.hidden;
    const auto sum = [&] { add(plan_.tp, sp ? "reduce_scatter" : "all_reduce", values * stream_); };
    const auto gather = [&](int64_t width) {
      if (sp) add(plan_.tp, "all_gather", values * width);
    };
    const SegmentKind kind = model_.segments[instruction.target].kind;
    const bool forward = instruction.op == Op::Forward;
    if (kind == SegmentKind::Embedding) {
      forward ? sum() : gather(stream_);
    } else if (kind == SegmentKind::Head) {
      gather(working_);
      // The loss needs each token's largest logit, sum of exponentials and target logit.
      forward ? add(plan_.tp, "all_reduce", 3 * count * master_) : sum();
    } else {
      gather(forward ? working_ : 2 * working_);
      sum();
    }
  }

  PredictedTraffic traffic_;
};

}  // namespace

PredictedTraffic predict_traffic(const Workload& workload, const RankPlan& plan) {
  return TrafficModel(workload, plan).predict();
}

}  // namespace isograd
