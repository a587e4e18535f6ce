#include "harness/parallel/segments.hpp"

#include <torch/csrc/autograd/autograd.h>

namespace isograd {
namespace {

/// Each rank looks up the tokens in its slice of the vocabulary, and the slices are summed.
class EmbeddingRun : public SegmentRun {
 public:
  EmbeddingRun(const LayerOps& ops, const Pass& pass) : ops_(ops), pass_(pass) {}

  at::Tensor forward(const at::Tensor& /*input*/) override {
    const VocabularySlice slice = own_tokens();
    const at::Tensor x =
        ops_.tp.leave(ops_.parameters.weight(tokens).index_select(0, slice.rows).mul_(slice.owned)).get();
    if (ops_.context.holds(positions)) x.add_(ops_.parameters.weight(positions).index_select(0, own_positions()));
    mask_ = ops_.stream_mask("embed", pass_);
    return ops_.dropout(x, mask_);
  }

  at::Tensor backward(const at::Tensor& gradient, Deferred* /*deferred*/) override {
    const at::Tensor local = ops_.dropout(gradient, mask_);
    const at::ScalarType master = ops_.context.dtypes.master;
    if (ops_.gradients.trains(positions))
      ops_.gradients.accumulator(positions).index_add_(0, own_positions(), local.to(master));
    const at::Tensor all = ops_.tp.enter(local, pass_.size()).get();
    const VocabularySlice slice = own_tokens();
    if (ops_.gradients.trains(tokens))
      ops_.gradients.accumulator(tokens).index_add_(0, slice.rows, all.to(master) * slice.owned);
    return {};
  }

 private:
  static constexpr const char* tokens = "embed.weight";
  static constexpr const char* positions = "position.weight";

  VocabularySlice own_tokens() const {
    const Box& box = ops_.context.locate(tokens).slot->box;
    return {pass_.inputs, box.offset[0], box.extent[0]};
  }

  at::Tensor own_positions() const { return padded_cut(pass_.positions, ops_.context.plan.local_tokens(pass_.size())); }

  const LayerOps& ops_;
  const Pass& pass_;
  at::Tensor mask_;
};

/// x + out(core(inputs(norm(x)))), with column-parallel inputs and a row-parallel output.
class ResidualRun : public SegmentRun {
 public:
  ResidualRun(const LayerOps& ops, const SegmentSpec& spec, const Pass& pass)
      : ops_(ops),
        kernels_(ops.context.kernels),
        spec_(spec),
        pass_(pass),
        out_weight_(spec.prefix + ".out.weight"),
        out_bias_(spec.prefix + ".out.bias") {}

  at::Tensor forward(const at::Tensor& input) override {
    Saved saved = compute_hidden(input);
    const at::Tensor partial = for_all_tokens();
    ops_.project_out(partial, spec_, saved.hidden, pass_.tokens);
    const auto sum = [&](const at::Tensor& tensor) { return ops_.tp.leave(tensor).get(); };
    const at::Tensor bias = ops_.parameters.weight(out_bias_);
    const at::Tensor update = bias.defined() ? ops_.context.policies->sum_and_bias(partial, bias, sum) : sum(partial);
    at::Tensor output = ops_.dropout(update, saved.residual_mask).add_(input);
    if (ops_.context.plan.layout.recompute) {
      input_ = input;
    } else {
      // Keeping all tokens' input would undo what sp saves, so backward gathers it again.
      saved.entered.reset();
      if (is_swiglu()) saved.hidden.reset();
      saved_ = std::move(saved);
    }
    return output;
  }

  at::Tensor backward(const at::Tensor& gradient, Deferred* deferred) override {
    Saved saved = input_.defined() ? compute_hidden(input_) : std::move(saved_);
    const int64_t tokens = pass_.size();
    const at::Tensor of_update = ops_.dropout(gradient, saved.residual_mask);
    const Arriving of_partial = ops_.tp.enter(of_update.to(ops_.context.dtypes.working), tokens);
    const Arriving entered =
        saved.entered.defined() ? Arriving{saved.entered, finished_work()} : ops_.tp.enter(saved.normed.output, tokens);
    ops_.add_bias_gradient(out_bias_, of_update);
    const at::Tensor of_projected = backward_core(saved, of_partial.get(), deferred);
    // The sum over tp runs while the weight gradients are computed.
    const at::Tensor of_entered = for_all_tokens();
    ops_.project_backward(of_entered, spec_, of_projected, pass_.tokens);
    const Arriving of_normed = ops_.tp.leave(of_entered);
    ops_.add_projection_gradients(spec_, of_projected, entered.get(), deferred);
    return ops_.norm_backward(spec_.prefix, saved.normed, of_normed.get(), gradient);
  }

 private:
  struct Saved {
    LayerOps::Normed normed;
    at::Tensor entered;
    at::Tensor projected;  ///< The core's inputs, side by side.
    /// From the gradient of the core's output to those of its inputs. SwiGLU has none.
    std::function<std::vector<at::Tensor>(const at::Tensor&)> core_backward;
    std::vector<LayerOps::Normed> head_norms;  ///< Of the queries and the keys.
    at::Tensor hidden;
    at::Tensor hidden_mask;
    at::Tensor residual_mask;
  };

  at::Tensor for_all_tokens() const {
    return at::empty({pass_.size(), ops_.context.model.dims.hidden}, ops_.context.master().dtype(ops_.context.stream));
  }

  Saved compute_hidden(const at::Tensor& input) const {
    Saved saved;
    saved.normed = ops_.norm(spec_.prefix, input);
    saved.entered = ops_.tp.enter(saved.normed.output, pass_.size()).get();
    saved.projected = ops_.project(spec_, saved.entered, pass_.tokens);
    saved.hidden_mask = ops_.hidden_mask(spec_.prefix + ".hidden", pass_, out_weight_);
    saved.residual_mask = ops_.stream_mask(spec_.prefix + ".residual", pass_);
    saved.hidden = ops_.dropout(forward_core(saved), saved.hidden_mask);
    return saved;
  }

  bool is_swiglu() const { return spec_.kind == SegmentKind::FeedForward && ops_.context.model.dims.is_llama(); }

  at::Tensor forward_core(Saved& saved) const {
    std::vector<at::Tensor> inputs = ops_.split(spec_, saved.projected);
    if (is_swiglu()) return kernels_.swiglu(inputs[0], inputs[1]);
    if (spec_.kind == SegmentKind::Attention) {
      const at::Tensor turned = saved.projected.narrow(1, 0, inputs[0].size(1) + inputs[1].size(1));
      for (size_t i = 0; i < 2 && ops_.context.model.dims.head_norms; ++i)
        saved.head_norms.push_back(ops_.norm_heads(spec_.inputs[i], inputs[i]));
      ops_.rotate(turned, turned, pass_, 1);
      auto [output, backward] = ops_.cp.attend(inputs, pass_);
      saved.core_backward = std::move(backward);
      return output;
    }
    // Any other core has no weights and no collectives, so autograd can have it.
    for (at::Tensor& input : inputs) input = input.detach().requires_grad_();
    const at::Tensor output = reference::Core::activate(inputs);
    saved.core_backward = [=](const at::Tensor& gradient) {
      return torch::autograd::grad({output}, inputs, {gradient});
    };
    return output.detach();
  }

  /// Back through the output projection and the core. The gradients of the core's inputs take those inputs' place.
  at::Tensor backward_core(Saved& saved, const at::Tensor& of_partial, Deferred* deferred) const {
    const at::Tensor of_core =
        ops_.dropout(ops_.project_out_backward(spec_, of_partial, pass_.tokens), saved.hidden_mask);
    at::Tensor projected = std::exchange(saved.projected, {});
    const std::vector<at::Tensor> inputs = ops_.split(spec_, projected);
    if (is_swiglu())
      saved.hidden = ops_.dropout(kernels_.swiglu_backward(inputs[0], inputs[1], of_core), saved.hidden_mask);
    ops_.add_weight_gradient(out_weight_, of_partial, std::exchange(saved.hidden, {}), deferred);
    if (is_swiglu()) return projected;
    const std::vector<at::Tensor> gradients = std::exchange(saved.core_backward, {})(of_core);
    if (gradients.size() == 1) return gradients.front();
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (spec_.kind == SegmentKind::Attention && i < 2) {
        ops_.rotate(inputs[i], gradients[i], pass_, -1);
        if (!saved.head_norms.empty()) ops_.norm_heads_backward(spec_.inputs[i], saved.head_norms[i], inputs[i]);
      } else {
        inputs[i].copy_(gradients[i]);
      }
    }
    return projected;
  }

  const LayerOps& ops_;
  const kernels::Kernels& kernels_;
  const SegmentSpec& spec_;
  const Pass& pass_;
  std::string out_weight_;
  std::string out_bias_;
  at::Tensor input_;  ///< All that is kept under recomputation.
  Saved saved_;
};

/// The last norm, each rank's slice of the logits, and the loss.
class HeadRun : public SegmentRun {
 public:
  HeadRun(const LayerOps& ops, const Pass& pass) : ops_(ops), pass_(pass), weight_(ops.context.model.head_weight()) {}

  at::Tensor forward(const at::Tensor& input) override {
    normed_ = ops_.norm("head", input);
    const at::Tensor entered = ops_.tp.enter(normed_.output, pass_.size()).get();
    const int64_t first = ops_.context.locate(weight_).slot->box.offset[0];
    // The logits, until the loss replaces them.
    of_logits_ = ops_.context.kernels.product(entered, ops_.parameters.weight(weight_).t(), entered.scalar_type());
    return ops_.tp.cross_entropy(of_logits_, first, pass_.targets, pass_.loss_weight);
  }

  at::Tensor backward(const at::Tensor& /*gradient*/, Deferred* deferred) override {
    const Arriving entered = ops_.tp.enter(normed_.output, pass_.size());
    const Arriving of_normed =
        ops_.tp.leave(ops_.context.kernels.product(of_logits_, ops_.parameters.weight(weight_), ops_.context.stream));
    ops_.add_weight_gradient(weight_, of_logits_, entered.get(), deferred);
    return ops_.norm_backward("head", normed_, of_normed.get(), {});
  }

 private:
  const LayerOps& ops_;
  const Pass& pass_;
  std::string weight_;
  LayerOps::Normed normed_;
  at::Tensor of_logits_;
};

}  // namespace

std::unique_ptr<SegmentRun> start_segment(const LayerOps& ops, const SegmentSpec& spec, const Pass& pass) {
  if (spec.kind == SegmentKind::Embedding) return std::make_unique<EmbeddingRun>(ops, pass);
  if (spec.kind == SegmentKind::Head) return std::make_unique<HeadRun>(ops, pass);
  if (spec.kind == SegmentKind::Experts) return start_mixture(ops, spec, pass);
  return std::make_unique<ResidualRun>(ops, spec, pass);
}

}  // namespace isograd
