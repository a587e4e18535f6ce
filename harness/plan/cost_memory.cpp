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
    // At full precision the master shard is a part of the working copy.
    if (bucket.is_gathered || bucket.format != Format::Master) memory_.parameters += shard;
    if (!bucket.is_gathered) memory_.parameters += working_copy(bucket);
    if (!bucket.trainable) return;
    memory_.gradients += bucket.is_scattered ? shard : bucket.size * master_;
    memory_.optimizer += shard * workload_.optimizer.state_tensors(bucket.is_orthogonalised);
  }

  int64_t gathered(int unit) const {
    int64_t bytes = 0;
    for (const Bucket& bucket : plan_.units[unit].buckets) bytes += bucket.is_gathered ? working_copy(bucket) : 0;
    return bytes;
  }

  int64_t unreduced(int unit) const {
    int64_t bytes = 0;
    for (const Bucket& bucket : plan_.units[unit].buckets)
      bytes += bucket.trainable && bucket.is_scattered ? bucket.size * master_ : 0;
    return bytes;
  }

  /// For one token: each of its experts' input, gate, up and output, and the router's probabilities.
  int64_t saved_by_experts() const {
    const ModelDims& dims = model_.dims;
    const int64_t shared = dims.experts.shared_ffn > 0 ? dims.hidden + 2 * own(dims.experts.shared_ffn) : 0;
    return (2 * dims.experts.top_k * (dims.hidden + own(dims.ffn)) + shared) * working_ + dims.experts.count * master_;
  }

  /// What a segment keeps from forward for backward.
  int64_t saved(const Instruction& instruction, bool recompute) const {
    const ModelDims& dims = model_.dims;
    const SegmentKind kind = model_.segments[instruction.target].kind;
    const int64_t tokens = plan_.tokens(instruction.pass);
    const int64_t values = plan_.local_tokens(tokens).size() * dims.hidden;
    const auto split = [&](int64_t width) { return tokens * own(width); };
    if (kind == SegmentKind::Embedding) return 0;
    if (kind == SegmentKind::Head) return values * (stream_ + working_) + split(dims.vocab) * working_;
    if (recompute) return values * stream_;
    if (kind == SegmentKind::Experts) return values * (stream_ + working_) + tokens * saved_by_experts();
    // Queries, keys, values and the result; or the gate and its input, or GELU's input and output.
    const int64_t attention = split(2 * dims.attention_width() + 2 * dims.kv_heads * dims.head_dim());
    const int64_t feed_forward = 2 * split(dims.has_experts() ? dims.experts.dense_ffn : dims.ffn);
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
        if (unit >= 0 && accumulating_.insert(unit).second) change(unreduced(unit));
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
