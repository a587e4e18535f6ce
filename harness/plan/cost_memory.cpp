#include <algorithm>
#include <set>

#include "harness/plan/cost_model.hpp"

namespace isograd {
namespace {

class MemoryModel : CostModel {
 public:
  using CostModel::CostModel;

  PredictedMemory predict() {
    for (const Unit& unit : plan_.units) {
      for (const Bucket& bucket : unit.buckets) add_state(bucket);
    }
    for (const Instruction& instruction : plan_.program) follow(instruction);
    return memory_;
  }

 private:
  void add_state(const Bucket& bucket) {
    const int64_t shard = bucket.shard.size() * master_;
    if (plan_.layout.zero == 3) {
      memory_.parameters += shard;
    } else {
      // At full precision the master shard is a part of the working copy.
      memory_.parameters += bucket.low_precision ? shard + bucket.size * working_ : bucket.size * master_;
    }
    if (!bucket.trainable) return;
    memory_.gradients += plan_.layout.zero >= 2 ? shard : bucket.size * master_;
    memory_.optimizer += shard * workload_.optimizer.state_tensors();
  }

  int64_t gathered(int unit) const {
    int64_t bytes = 0;
    for (const Bucket& bucket : plan_.units[unit].buckets)
      bytes += bucket.size * (bucket.low_precision ? working_ : master_);
    return bytes;
  }

  int64_t unreduced(int unit) const {
    int64_t bytes = 0;
    for (const Bucket& bucket : plan_.units[unit].buckets) bytes += bucket.trainable ? bucket.size * master_ : 0;
    return plan_.layout.zero >= 2 ? bytes : 0;
  }

  /// What a segment keeps from forward for backward.
  int64_t saved(const Instruction& instruction, bool recompute) const {
    const ModelDims& dims = model_.dims;
    const SegmentKind kind = model_.segments[instruction.target].kind;
    const int64_t tokens = plan_.rows[instruction.pass].size() * workload_.seq_len;
    const int64_t values = plan_.local_tokens(tokens).size() * dims.hidden;
    const auto split = [&](int64_t width) {
      return tokens * Range{0, width}.part(plan_.tp_index, plan_.tp.size()).size();
    };
    if (kind == SegmentKind::Embedding) return 0;
    if (kind == SegmentKind::Head) return values * (stream_ + working_) + split(dims.vocab) * working_;
    if (recompute) return values * stream_;
    // Queries, keys, values and the result; or the gate and its input, or GELU's input and output.
    const int64_t attention = split(2 * dims.attention_width() + 2 * dims.kv_heads * dims.head_dim());
    const int64_t feed_forward = 2 * split(dims.ffn);
    return values * (stream_ + working_) + (kind == SegmentKind::Attention ? attention : feed_forward) * working_;
  }

  void follow(const Instruction& instruction) {
    const bool deferred = plan_.layout.schedule == ScheduleKind::ZeroBubble;
    const bool recompute = plan_.layout.recompute;
    if (instruction.op == Op::Gather) change(gathered(instruction.target));
    if (instruction.op == Op::Release) change(-gathered(instruction.target));
    if (instruction.op == Op::Forward) change(saved(instruction, recompute));
    if (instruction.op == Op::Backward) {
      for (const int parameter : model_.segments[instruction.target].parameters) {
        const int unit = plan_.unit_of[parameter];
        if (accumulating_.insert(unit).second) change(unreduced(unit));
      }
      change(saved(instruction, false) - saved(instruction, recompute));
    }
    if (instruction.op == (deferred ? Op::Weights : Op::Backward)) change(-saved(instruction, false));
    if (instruction.op == Op::Reduce) change(-std::exchange(in_flight_, unreduced(instruction.target)));
  }

  void change(int64_t bytes) {
    live_ += bytes;
    memory_.transient = std::max(memory_.transient, live_);
  }

  PredictedMemory memory_;
  int64_t live_ = 0;
  int64_t in_flight_ = 0;
  std::set<int> accumulating_;
};

}  // namespace

PredictedMemory predict_memory(const Workload& workload, const RankPlan& plan) {
  return MemoryModel(workload, plan).predict();
}

}  // namespace isograd
