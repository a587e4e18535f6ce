#include "harness/plan/cost_model.hpp"

namespace isograd {
namespace {

class TrafficModel : CostModel {
 public:
  using CostModel::CostModel;

  PredictedTraffic predict(bool is_skipped) {
    for (const Instruction& instruction : plan_.program) {
      const Op op = instruction.op;
      if (op == Op::Gather) gather(plan_.units[instruction.target], true);
      if (op == Op::Reduce) reduce(plan_.units[instruction.target]);
      if (op == Op::Forward || op == Op::Backward || op == Op::Route) segment(instruction);
      if (op == Op::Count) add(plan_.balance, "all_reduce", 8 * dims_.layers * dims_.experts.count);
      for (const Message& message : instruction.messages)
        transfer(plan_.pp, message.send,
                 plan_.local_tokens(plan_.tokens(message.tensor.pass)).size() * dims_.hidden * stream_);
    }
    add(plan_.norm, "all_gather", int64_t{8} * plan_.norm.size());
    if (workload_.precision == Precision::Fp8) add(plan_.norm, "all_reduce", 4 * std::ssize(model_.parameters));
    for (const Unit& unit : plan_.units) {
      if (!is_skipped) orthogonalise(unit);
      if (plan_.layout.zero < 3) gather(unit, false);
    }
    return traffic_;
  }

 private:
  void add(const Group& group, const std::string& operation, int64_t bytes) {
    if (group.size() == 1) return;
    traffic_.payloads[group.name + "/" + operation] += bytes;
    ++traffic_.calls[group.name + "/" + operation];
    const double laps = operation == "all_reduce" ? 2 : 1;
    traffic_.bytes_sent += laps * static_cast<double>(bytes) * (group.size() - 1) / group.size();
  }

  void transfer(const Group& group, bool send, int64_t bytes) {
    traffic_.payloads[group.name + (send ? "/send" : "/receive")] += bytes;
    ++traffic_.calls[group.name + (send ? "/send" : "/receive")];
    if (send) traffic_.bytes_sent += static_cast<double>(bytes);
  }

  void gather(const Unit& unit, bool frozen_too) {
    for (const Bucket& bucket : unit.buckets) {
      if (frozen_too || bucket.trainable) add(bucket.shards, "all_gather", working_copy(bucket));
    }
  }

  void reduce(const Unit& unit) {
    for (const Bucket& bucket : unit.buckets) {
      if (!bucket.trainable) continue;
      add(bucket.shards, "reduce_scatter", bucket.size * master_);
      add(bucket.copies, "all_reduce", bucket.shard.size() * master_);
    }
  }

  /// Muon gathers each matrix's direction: over the shards, and then over tp in blocks of the largest size.
  void orthogonalise(const Unit& unit) {
    for (const Bucket& bucket : unit.buckets) {
      if (!bucket.trainable || !bucket.is_orthogonalised) continue;
      add(bucket.shards, "all_gather", bucket.size * master_);
      for (const Slot& slot : bucket.slots) {
        const Box largest = model_.parameters[slot.parameter].tensor_parallel_box(0, plan_.tp.size());
        add(plan_.tp, "all_gather", elements(largest.extent) * plan_.tp.size() * master_);
      }
    }
  }

  /// The tokens go to their experts and come back, and so do their gradients. Forward first shares the counts, and in
  /// fp8 tells the experts which tokens they have.
  void dispatch(int64_t tokens, bool forward) {
    const int64_t rows = tokens * dims_.experts.top_k;
    if (forward) add(plan_.ep, "all_gather", 8 * dims_.experts.count * plan_.ep.size());
    if (forward && workload_.precision == Precision::Fp8) add(plan_.ep, "all_to_all", 8 * rows);
    add(plan_.ep, "all_to_all", 2 * rows * dims_.hidden * working_);
  }

  /// Keys and values go round the ring, in backward with their gradients behind them.
  void attend(int64_t tokens, bool forward) {
    if (!plan_.layout.ring) {
      add(plan_.cp, "all_to_all", tokens * (2 * own(dims_.attention_width()) + key_value_width()) * working_);
      return;
    }
    for (int turn = 1; turn < plan_.cp.size(); ++turn) {
      for (const bool send : {true, false})
        transfer(plan_.cp, send, tokens * key_value_width() * (forward ? working_ : working_ + master_));
    }
  }

  /// Megatron's pattern: one sum where a split region ends, in each direction. Under sp each sum is a
  /// reduce-scatter, each region starts with a gather, and backward gathers the region's input again.
  void segment(const Instruction& instruction) {
    const bool sp = plan_.layout.sp;
    const int64_t count = plan_.tokens(instruction.pass);
    const int64_t values = round_up(count, sp ? plan_.tp.size() : 1) * dims_.hidden;
    const auto sum = [&] { add(plan_.tp, sp ? "reduce_scatter" : "all_reduce", values * stream_); };
    const auto gather = [&](int64_t width) {
      if (sp) add(plan_.tp, "all_gather", values * width);
    };
    const SegmentKind kind = model_.segments[instruction.target].kind;
    const bool forward = instruction.op != Op::Backward;
    if (kind == SegmentKind::Embedding) {
      forward ? sum() : gather(stream_);
    } else if (kind == SegmentKind::Head) {
      gather(working_);
      // The loss needs each token's largest logit, sum of exponentials and target logit.
      forward ? add(plan_.tp, "all_reduce", 3 * count * master_) : sum();
    } else {
      gather(forward ? working_ : 2 * working_);
      sum();
      const auto mix = [&](bool is_forward) {
        if (kind == SegmentKind::Experts) dispatch(count, is_forward);
        if (kind == SegmentKind::Attention) attend(count, is_forward);
      };
      mix(forward);
      if (!forward && plan_.layout.recompute) mix(true);
    }
  }

  const ModelDims& dims_ = model_.dims;
  PredictedTraffic traffic_;
};

}  // namespace

PredictedTraffic predict_traffic(const Workload& workload, const RankPlan& plan, bool is_skipped) {
  return TrafficModel(workload, plan).predict(is_skipped);
}

}  // namespace isograd
