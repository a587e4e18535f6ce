#include "harness/parallel/engine.hpp"

#include "harness/parallel/pipeline.hpp"
#include "harness/parallel/segments.hpp"
#include "harness/parallel/sharded_optimizer.hpp"
#include "reference/data.hpp"

namespace isograd {
namespace {

/// Executes a rank's program. It knows no technique: each is an instruction here, and a class of its own.
class NativeEngine : public Engine {
 public:
  explicit NativeEngine(EngineSetup setup)
      : context_(std::move(setup)),
        data_(context_.workload),
        parameters_(context_),
        gradients_(context_),
        optimizer_(context_, parameters_, gradients_),
        ops_(context_, parameters_, gradients_),
        pipeline_(context_),
        loss_sum_(at::zeros({}, context_.master().dtype(at::kDouble))) {}

  void compute_gradients(int step) override {
    load_passes(step);
    totals_ = {};
    loss_sum_.zero_();
    gradients_.begin_step();
    for (const Instruction& instruction : context_.plan.program) execute(instruction);
    pipeline_.finish();
    gradients_.finish();
    passes_.clear();
  }

  void update(int step) override {
    totals_.lr = context_.workload.optimizer.lr_at(step);
    optimizer_.step(*totals_.lr);
  }

  StepTotals totals() override {
    totals_.loss_sum = loss_sum_.item<double>();
    totals_.grad_norm = optimizer_.norm().item<double>();
    // The device is idle now, so a failed collective has shown itself, and its numbers must not be reported.
    context_.world->progress();
    return totals_;
  }

  std::vector<Shard> shards(StateKind kind) override {
    std::vector<Shard> result;
    for (int i = 0; i < std::ssize(context_.buckets); ++i) {
      const at::Tensor& values = state(kind, i);
      if (!values.defined()) continue;
      const Bucket& bucket = *context_.buckets[i];
      for_each_owned(bucket, [&](const Slot& slot, Range of_slot, Range of_shard) {
        result.push_back(
            {&context_.model.parameters[slot.parameter], slot.box, of_slot, cut(values, of_shard), bucket.primary});
      });
    }
    return result;
  }

  void resume(int updates) override {
    optimizer_.set_updates(updates);
    parameters_.publish_all();
  }

  StateBytes state_bytes() const override { return {parameters_.bytes(), gradients_.bytes(), optimizer_.bytes()}; }

 private:
  using Key = std::pair<int, int>;  ///< Segment and pass.

  const at::Tensor& state(StateKind kind, int bucket) const {
    if (kind == StateKind::Parameter) return parameters_.master(bucket);
    if (kind == StateKind::Gradient) return gradients_.shard(bucket);
    return kind == StateKind::FirstMoment ? optimizer_.first_moment(bucket) : optimizer_.second_moment(bucket);
  }

  void load_passes(int step) {
    const int64_t global = data_.loss_tokens(step, {0, context_.workload.batch});
    const int64_t seq_len = context_.workload.seq_len;
    for (const Range& rows : context_.plan.rows) {
      const reference::Batch batch = data_.rows(step, rows);
      const PassTokens tokens{static_cast<int>(passes_.size()), data_.loss_tokens(step, rows), global};
      passes_.push_back({step,
                         {rows.begin * seq_len, rows.end * seq_len},
                         batch.inputs.flatten().to(context_.device),
                         batch.targets.flatten().to(context_.device),
                         context_.policies->loss_weight(tokens)});
    }
  }

  void execute(const Instruction& instruction) {
    if (context_.on_instruction) context_.on_instruction(instruction);
    switch (instruction.op) {
      case Op::Gather:
        parameters_.gather(instruction.target);
        return;
      case Op::Release:
        parameters_.release(instruction.target);
        return;
      case Op::Reduce:
        gradients_.reduce(instruction.target);
        return;
      case Op::Exchange:
        pipeline_.exchange(instruction.messages);
        return;
      case Op::Forward:
        forward(instruction.target, instruction.pass);
        break;
      case Op::Backward:
        backward(instruction.target, instruction.pass);
        break;
      case Op::Weights:
        for (const auto& compute : deferred_.at({instruction.target, instruction.pass})) compute();
        deferred_.erase({instruction.target, instruction.pass});
        break;
    }
    context_.world->progress();
  }

  void forward(int segment, int pass) {
    const SegmentSpec& spec = context_.model.segments[segment];
    std::unique_ptr<SegmentRun>& run = runs_[{segment, pass}] = start_segment(ops_, spec, passes_[pass]);
    at::Tensor output =
        run->forward(spec.kind == SegmentKind::Embedding ? at::Tensor() : pipeline_.take({false, segment, pass}));
    const Range& rows = context_.plan.rows[pass];
    if (segment == context_.plan.segments.front()) {
      totals_.tokens += passes_[pass].tokens.size();
      totals_.rows.push_back(rows);
    }
    if (spec.kind == SegmentKind::Head) {
      loss_sum_.add_(output.sum(at::kDouble));
      totals_.loss_tokens += data_.loss_tokens(passes_[pass].step, rows);
    } else {
      pipeline_.put({false, segment + 1, pass}, std::move(output));
    }
  }

  void backward(int segment, int pass) {
    const bool is_head = context_.model.segments[segment].kind == SegmentKind::Head;
    Deferred* deferred =
        context_.plan.layout.schedule == ScheduleKind::ZeroBubble ? &deferred_[{segment, pass}] : nullptr;
    at::Tensor gradient = runs_.at({segment, pass})
                              ->backward(is_head ? at::Tensor() : pipeline_.take({true, segment + 1, pass}), deferred);
    runs_.erase({segment, pass});
    if (gradient.defined()) pipeline_.put({true, segment, pass}, std::move(gradient));
  }

  Context context_;
  reference::Dataset data_;
  ParameterStore parameters_;
  GradientStore gradients_;
  ShardedOptimizer optimizer_;
  LayerOps ops_;
  Pipeline pipeline_;
  std::vector<Pass> passes_;
  std::map<Key, std::unique_ptr<SegmentRun>> runs_;
  std::map<Key, Deferred> deferred_;
  at::Tensor loss_sum_;
  StepTotals totals_;
};

}  // namespace

std::unique_ptr<Engine> make_native_engine(EngineSetup setup) {
  return std::make_unique<NativeEngine>(std::move(setup));
}

}  // namespace isograd
