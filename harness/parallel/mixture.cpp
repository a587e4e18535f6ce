#include "harness/parallel/expert_parallel.hpp"
#include "harness/parallel/segments.hpp"

namespace isograd {
namespace {

/// One expert's SwiGLU network on its tokens, split over tp as a dense one is.
class ExpertRun {
 public:
  ExpertRun(const LayerOps& ops, SegmentSpec spec, const at::Tensor& input, TokenIds tokens, const at::Tensor& output)
      : ops_(ops), spec_(std::move(spec)), tokens_(std::move(tokens)), projected_(ops.project(spec_, input, tokens_)) {
    const std::vector<at::Tensor> parts = ops.split(spec_, projected_);
    ops.project_out(output, spec_, ops.context.kernels.swiglu(parts[0], parts[1]), tokens_);
  }

  /// Sets `of_input`. The weights' gradients go to `later`.
  void backward(const at::Tensor& of_input, const at::Tensor& gradient, const at::Tensor& input,
                Deferred& later) const {
    const std::vector<at::Tensor> parts = ops_.split(spec_, projected_);
    const at::Tensor hidden =
        ops_.context.kernels.swiglu_backward(parts[0], parts[1], ops_.project_out_backward(spec_, gradient, tokens_));
    ops_.add_weight_gradient(spec_.prefix + ".out.weight", gradient, hidden, &later);
    ops_.project_backward(of_input, spec_, projected_, tokens_);
    ops_.add_projection_gradients(spec_, projected_, input, &later);
  }

 private:
  const LayerOps& ops_;
  SegmentSpec spec_;
  TokenIds tokens_;
  at::Tensor projected_;
};

/// x + the weighted sum of each token's experts. Each tp rank routes all tokens and has some features of every expert,
/// so its outputs, and the gradients that it gets for the routers, are partial sums. The shared expert and the weights'
/// gradients are computed while tokens travel.
class MixtureRun : public SegmentRun {
 public:
  MixtureRun(const LayerOps& ops, const SegmentSpec& spec, const Pass& pass)
      : ops_(ops), context_(ops.context), dims_(ops.context.model.dims), spec_(spec), pass_(pass) {}

  at::Tensor forward(const at::Tensor& input) override {
    const Saved& saved = saved_.emplace(compute(input));
    const at::Tensor partial = saved.dispatch.collect(saved.outputs, saved.gates);
    if (saved.shared) partial.addcmul_(saved.shared_output, saved.shared_gate);
    at::Tensor output = ops_.dropout(ops_.tp.leave(partial.to(context_.stream)).get(), saved.mask).add_(input);
    saved_->entered.reset();
    if (context_.plan.layout.recompute) {
      input_ = input;
      saved_.reset();
    }
    return output;
  }

  at::Tensor backward(const at::Tensor& gradient, Deferred* deferred) override {
    const auto [master, working] = context_.dtypes;
    const Saved& saved = saved_ ? *saved_ : saved_.emplace(compute(input_));
    const Dispatch& dispatch = saved.dispatch;
    const at::Tensor of_partial = ops_.tp.enter(ops_.dropout(gradient, saved.mask).to(working), pass_.size()).get();
    const at::Tensor entered =
        saved.entered.defined() ? saved.entered : ops_.tp.enter(saved.normed.output, pass_.size()).get();
    const at::Tensor spread = dispatch.spread(of_partial).to(master);
    const at::Tensor of_gates = dispatch.unsort(at::linalg_vecdot(spread, saved.outputs.to(master)));
    const at::Tensor of_sorted = spread.mul_(dispatch.sort(saved.gates)).to(working);
    const bool joins = context_.policies->joins_backward(saved.inputs.size(0));
    const Arriving of_outputs = joins ? dispatch.to_experts(of_sorted) : Arriving{saved.inputs, finished_work()};

    Deferred own;
    Deferred& later = deferred != nullptr ? *deferred : own;
    const at::Tensor x = entered.to(master);
    const at::Tensor of_entered = at::empty_like(x);
    if (saved.shared) {
      const at::Tensor wide = of_partial.to(master);
      const at::Tensor of_gate = at::linalg_vecdot(wide, saved.shared_output.to(master)).unsqueeze(1);
      saved.shared->backward(of_entered, (wide * saved.shared_gate).to(working), entered, later);
      router_backward(".shared_router.weight", at::sigmoid_backward(of_gate, saved.shared_gate), x, of_entered, later);
    } else {
      of_entered.zero_();
    }
    router_backward(".router.weight", logit_gradients(saved, context_.policies->gate_gradients(of_gates)), x,
                    of_entered, later);

    const at::Tensor of_inputs = at::empty_like(saved.inputs);
    const at::Tensor& arrived = of_outputs.get();
    for (const auto& [rows, expert] : saved.experts)
      expert.backward(cut(of_inputs, rows), cut(arrived, rows), cut(saved.inputs, rows), later);
    const Arriving returning =
        joins ? dispatch.to_tokens(of_inputs) : Arriving{at::zeros_like(of_sorted), finished_work()};
    for (const auto& add_weight_gradient : own) {
      add_weight_gradient();
      context_.world->progress();
    }
    of_entered.add_(
        dispatch.collect(context_.policies->returned_gradients(returning.get(), dispatch.local_rows()), {}));
    return ops_.norm_backward(spec_.prefix, saved.normed, ops_.tp.leave(of_entered.to(context_.stream)).get(),
                              gradient);
  }

 private:
  struct Saved {
    LayerOps::Normed normed;
    at::Tensor entered;
    at::Tensor logits;
    at::Tensor chosen;
    Dispatch dispatch;
    at::Tensor gates = {};
    at::Tensor inputs = {};                                 ///< On the experts' side.
    at::Tensor outputs = {};                                ///< Sorted, on the tokens' side.
    std::vector<std::pair<Range, ExpertRun>> experts = {};  ///< Those of this rank that have tokens, with their rows.
    std::optional<ExpertRun> shared = {};
    at::Tensor shared_output = {};
    at::Tensor shared_gate = {};
    at::Tensor mask = {};
  };

  at::Tensor router(const char* leaf) const {
    return ops_.parameters.weight(spec_.prefix + leaf).to(context_.dtypes.master);
  }

  Saved compute(const at::Tensor& input) const {
    const LayerOps::Normed normed = ops_.norm(spec_.prefix, input);
    const at::Tensor entered = ops_.tp.enter(normed.output, pass_.size()).get();
    const at::Tensor x = entered.to(context_.dtypes.master);
    const at::Tensor logits = x.mm(router(".router.weight").t());
    const at::Tensor chosen = ops_.routers.choose(spec_, pass_, logits);
    Saved saved{normed, entered, logits, chosen, Dispatch(context_, chosen)};
    const Dispatch& dispatch = saved.dispatch;
    const Arriving inputs = dispatch.to_experts(dispatch.spread(entered));
    saved.gates = reference::expert_weights(dims_, logits, chosen);
    saved.mask = ops_.stream_mask(spec_.prefix + ".residual", pass_);
    if (dims_.experts.shared_ffn > 0) {
      saved.shared_output = at::empty_like(entered);
      saved.shared.emplace(ops_, spec_.expert(dims_.experts.count), entered, pass_.tokens, saved.shared_output);
      saved.shared_gate = x.mm(router(".shared_router.weight").t()).sigmoid_();
    }
    saved.inputs = inputs.get();
    // Only fp8's operands are listed by token.
    const at::Tensor ids = context_.workload.precision == Precision::Fp8
                               ? dispatch.to_experts(dispatch.spread(pass_.tokens.ids)).get()
                               : at::Tensor();
    const at::Tensor outputs = at::empty_like(saved.inputs);
    for (int64_t index = context_.plan.experts.begin; index < context_.plan.experts.end; ++index) {
      const Range rows = dispatch.rows_of(index);
      if (rows.size() == 0) continue;
      const TokenIds tokens{pass_.tokens.pass, ids.defined() ? cut(ids, rows) : ids};
      saved.experts.emplace_back(
          rows, ExpertRun(ops_, spec_.expert(index), cut(saved.inputs, rows), tokens, cut(outputs, rows)));
    }
    saved.outputs = dispatch.to_tokens(outputs).get();
    return saved;
  }

  at::Tensor logit_gradients(const Saved& saved, const at::Tensor& of_gates) const {
    const auto through_softmax = [](const at::Tensor& gradient, const at::Tensor& output) {
      return at::_softmax_backward_data(gradient, output, 1, output.scalar_type());
    };
    const at::Tensor of_probabilities = at::zeros_like(saved.logits);
    if (context_.workload.balances()) of_probabilities.add_(ops_.routers.slopes(spec_, pass_));
    if (!dims_.experts.normalised) of_probabilities.scatter_add_(1, saved.chosen, of_gates);
    at::Tensor of_logits = through_softmax(of_probabilities, saved.logits.softmax(1));
    if (dims_.experts.normalised) of_logits.scatter_add_(1, saved.chosen, through_softmax(of_gates, saved.gates));
    return of_logits;
  }

  void router_backward(const char* leaf, const at::Tensor& of_logits, const at::Tensor& x, const at::Tensor& of_x,
                       Deferred& later) const {
    of_x.addmm_(of_logits, router(leaf));
    ops_.add_weight_gradient(spec_.prefix + leaf, of_logits, x, &later);
  }

  const LayerOps& ops_;
  const Context& context_;
  const ModelDims& dims_;
  const SegmentSpec& spec_;
  const Pass& pass_;
  at::Tensor input_;  ///< All that is kept under recomputation.
  std::optional<Saved> saved_;
};

}  // namespace

std::unique_ptr<SegmentRun> start_mixture(const LayerOps& ops, const SegmentSpec& spec, const Pass& pass) {
  return std::make_unique<MixtureRun>(ops, spec, pass);
}

}  // namespace isograd
