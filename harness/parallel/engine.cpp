#include "harness/parallel/engine.hpp"

#include "harness/parallel/loader.hpp"
#include "harness/parallel/pipeline.hpp"
#include "harness/parallel/segments.hpp"
#include "harness/parallel/sharded_optimizer.hpp"

namespace isograd {
namespace {

/// Executes a rank's program. It knows no technique: each is an instruction here, and a class of its own.
class NativeEngine : public Engine {
 public:
  explicit NativeEngine(EngineSetup setup)
      : context_(std::move(setup)),
        parameters_(context_),
        gradients_(context_),
        optimizer_(context_, parameters_, gradients_),
        routers_(context_),
        fp8_(context_, parameters_),
        ops_(context_, parameters_, gradients_, routers_, fp8_),
        loader_(context_, ops_.cp),
        pipeline_(context_),
        loss_sum_(at::zeros({}, context_.master().dtype(at::kDouble))) {}

  void compute_gradients(int step) override {
    const LossScaler& scaler = optimizer_.progress.scaler;
    passes_ = loader_.passes(step, scaler.scale);
    totals_ = {};
    if (scaler.is_on()) totals_.loss_scale = scaler.scale;
    if (context_.plan.cp.size() > 1) totals_.positions = context_.plan.positions;
    routers_.begin_step();
    loss_sum_.zero_();
    gradients_.begin_step();
    for (const Instruction& instruction : context_.plan.program) execute(instruction);
    pipeline_.finish();
    gradients_.finish(scaler.scale);
    if (step == context_.workload.overflow_step) overflow();
    passes_.clear();
  }

  void update(int step) override {
    totals_.lr = context_.workload.optimizer.lr_at(step);
    totals_.is_skipped = !optimizer_.step(*totals_.lr);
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

  Choices take_choices() override {
    Choices choices;
    routers_.hand_over(choices);
    fp8_.hand_over(choices);
    return choices;
  }

  Progress progress() const override { return optimizer_.progress; }

  void resume(const Progress& progress) override {
    optimizer_.progress = progress;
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

  /// As Workload::overflow_step says.
  void overflow() {
    const auto trains = [&](const ParameterSpec& spec) { return context_.workload.trains(spec); };
    const ParameterSpec& first = *std::ranges::find_if(context_.model.parameters, trains);
    for (const Shard& shard : shards(StateKind::Gradient)) {
      if (shard.parameter == &first && shard.range.begin == 0 && std::ranges::max(shard.box.offset) == 0)
        shard.values[0].fill_(INFINITY);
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
      case Op::Count:
        routers_.count();
        return;
      case Op::Route:
        route(instruction.target, instruction.pass);
        break;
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

  at::Tensor start(int segment, int pass) {
    std::unique_ptr<SegmentRun>& run = runs_[{segment, pass}] =
        start_segment(ops_, context_.model.segments[segment], passes_[pass]);
    return run->forward(segment == 0 ? at::Tensor() : pipeline_.take({false, segment, pass}));
  }

  void route(int segment, int pass) {
    at::Tensor output = start(segment, pass);
    runs_.erase({segment, pass});
    if (segment + 1 < context_.model.end_of_experts()) pipeline_.put({false, segment + 1, pass}, std::move(output));
  }

  void forward(int segment, int pass) {
    const SegmentSpec& spec = context_.model.segments[segment];
    at::Tensor output = start(segment, pass);
    const Range& rows = context_.plan.rows[pass];
    if (segment == context_.plan.segments.front()) {
      totals_.tokens += passes_[pass].size();
      totals_.rows.push_back(rows);
    }
    if (spec.kind == SegmentKind::Head) {
      loss_sum_.add_(output.sum(at::kDouble));
      totals_.loss_tokens += passes_[pass].loss_tokens;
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
  ParameterStore parameters_;
  GradientStore gradients_;
  ShardedOptimizer optimizer_;
  Routers routers_;
  Fp8Products fp8_;
  LayerOps ops_;
  Loader loader_;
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
