#include <set>

#include "harness/faults/faults.hpp"
#include "harness/parallel/context.hpp"

namespace isograd {
namespace {

class WrongWeight : public Policies {
 public:
  /// `weight` is given the right weight.
  explicit WrongWeight(std::function<double(const PassTokens&, double)> weight) : weight_(std::move(weight)) {}

  double loss_weight(const PassTokens& tokens) override { return weight_(tokens, Policies::loss_weight(tokens)); }

 private:
  std::function<double(const PassTokens&, double)> weight_;
};

class BiasPerRank : public Policies {
 public:
  at::Tensor sum_and_bias(const at::Tensor& partial, const at::Tensor& bias,
                          const std::function<at::Tensor(const at::Tensor&)>& sum) override {
    return sum(partial.add_(bias));
  }
};

/// Every tp rank draws the mask of the first one's tokens, as ranks with one generator state do.
class SharedMask : public Policies {
 public:
  explicit SharedMask(int tp_index) : tp_index_(tp_index) {}

  MaskDraw dropout_draw(MaskDraw own) override {
    Range& tokens = own.block.tokens;
    const int64_t shift = own.block.columns.size() == own.block.width ? tp_index_ * tokens.size() : 0;
    tokens = {tokens.begin - shift, tokens.end - shift};
    return own;
  }

 private:
  int tp_index_;
};

/// A block that is asked for again gets another mask, as when a generator's state is not restored.
class FreshMask : public Policies {
 public:
  MaskDraw dropout_draw(MaskDraw own) override {
    if (!drawn_.emplace(own.block.site, own.block.step, own.block.tokens.begin).second) ++own.seed;
    return own;
  }

 private:
  std::set<std::tuple<std::string, int, int64_t>> drawn_;
};

class WrongCut : public Policies {
 public:
  explicit WrongCut(std::function<void(const reference::Batch&)> edit) : edit_(std::move(edit)) {}

  void before_cut(const reference::Batch& rows) override { edit_(rows); }

 private:
  std::function<void(const reference::Batch&)> edit_;
};

class StaleKeys : public Policies {
  at::Tensor keys_in_backward(const at::Tensor& own, const at::Tensor& /*arrived*/) override { return own; }
};

std::shared_ptr<Policies> context_fault(const std::string& fault, const RankPlan& plan) {
  const std::vector<Range> own = plan.positions;
  if (fault == "ring-stale-kv") return std::make_shared<StaleKeys>();
  if (fault == "documents-merged")
    return std::make_shared<WrongCut>([](const reference::Batch& rows) { rows.starts.zero_(); });
  if (fault == "positions-local") {
    return std::make_shared<WrongCut>([own](const reference::Batch& rows) {
      for (const Range& piece : own)
        rows.positions.narrow(1, piece.begin, piece.size()).copy_(at::arange(piece.size()));
    });
  }
  if (fault != "labels-shifted-after-cut") return nullptr;
  return std::make_shared<WrongCut>([own](const reference::Batch& rows) {
    for (const Range& piece : own) rows.targets.select(1, piece.end - 1).fill_(reference::ignored_target);
  });
}

class OwnBalance : public Policies {
  at::Tensor balanced_counts(const at::Tensor& own, const at::Tensor& /*of_batch*/) override { return own; }
};

class DetachedGates : public Policies {
  at::Tensor gate_gradients(const at::Tensor& gradients) override { return at::zeros_like(gradients); }
};

class SlicedReturn : public Policies {
  at::Tensor returned_gradients(const at::Tensor& gradients, Range local) override {
    at::Tensor sliced = at::zeros_like(gradients);
    cut(sliced, local).copy_(cut(gradients, local));
    return sliced;
  }
};

class LeavesWhenEmpty : public Policies {
  bool joins_backward(int64_t tokens) override { return tokens > 0; }
};

class MeanExpertNorm : public Policies {
 public:
  explicit MeanExpertNorm(int ep) : ep_(ep) {}

  at::Tensor expert_squares(const at::Tensor& own) override { return own / ep_; }

 private:
  int ep_;
};

std::shared_ptr<Policies> expert_fault(const std::string& fault, const RankPlan& plan) {
  if (fault == "balance-per-rank") return std::make_shared<OwnBalance>();
  if (fault == "router-detached") return std::make_shared<DetachedGates>();
  if (fault == "dispatch-grads-sliced") return std::make_shared<SlicedReturn>();
  if (fault == "empty-rank-skips-backward") return std::make_shared<LeavesWhenEmpty>();
  return fault == "expert-norms-averaged" ? std::make_shared<MeanExpertNorm>(plan.layout.ep) : nullptr;
}

class OwnOverflow : public Policies {
  bool overflows(const at::Tensor& own_squares, const at::Tensor& /*norm*/) override {
    return !std::isfinite(own_squares.item<double>());
  }
};

class ScaledNorm : public Policies {
  at::Tensor norm_to_clip_by(const at::Tensor& norm, double loss_scale) override { return norm * loss_scale; }
};

class OwnRanges : public Policies {
  at::Tensor fp8_ranges(const at::Tensor& of_shards, const at::Tensor& /*of_wholes*/) override { return of_shards; }
};

/// Rows of zeros change nothing in the iteration, so this is the same as leaving them out.
class OwnRows : public Policies {
  at::Tensor muon_input(const at::Tensor& whole, const Box& block, Range own) override {
    const at::Tensor kept = whole.new_zeros(block.extent);
    cut(kept.view(-1), own).copy_(cut(cut(whole, block).flatten(), own));
    at::Tensor input = at::zeros_like(whole);
    cut(input, block).copy_(kept);
    return input;
  }
};

std::shared_ptr<Policies> optimizer_fault(const std::string& fault, const RankPlan& /*plan*/) {
  if (fault == "overflow-seen-locally") return std::make_shared<OwnOverflow>();
  if (fault == "clip-before-unscale") return std::make_shared<ScaledNorm>();
  if (fault == "amax-per-shard") return std::make_shared<OwnRanges>();
  return fault == "muon-on-shards" ? std::make_shared<OwnRows>() : nullptr;
}

std::shared_ptr<Policies> faulty_policies(const std::string& fault, const RankPlan& plan) {
  for (const auto make : {context_fault, expert_fault, optimizer_fault}) {
    if (std::shared_ptr<Policies> policies = make(fault, plan)) return policies;
  }
  const int dp = plan.layout.dp();
  const int passes = plan.layout.passes();
  const auto weighing = [](auto weight) { return std::make_shared<WrongWeight>(weight); };
  // The right weight is each replica's mean times 1/dp, so these two are a lost and a repeated average.
  if (fault == "sum-not-mean") return weighing([=](const PassTokens&, double right) { return right * dp; });
  if (fault == "averaged-twice") return weighing([=](const PassTokens&, double right) { return right / dp; });
  if (fault == "context-averaged-twice")
    return weighing([cp = plan.layout.cp](const PassTokens&, double right) { return right / cp; });
  if (fault == "mean-of-means") {
    return weighing(
        [=](const PassTokens& tokens, double) { return 1 / static_cast<double>(tokens.own * dp * passes); });
  }
  // Overwriting the earlier passes' gradients leaves what adding nothing for them does.
  if (fault == "last-microbatch-only")
    return weighing([=](const PassTokens& tokens, double right) { return tokens.pass + 1 == passes ? right : 0; });
  if (fault == "bias-per-rank") return std::make_shared<BiasPerRank>();
  if (fault == "dropout-same-mask") return std::make_shared<SharedMask>(plan.tp_index);
  if (fault == "recompute-new-mask") return std::make_shared<FreshMask>();
  return nullptr;
}

}  // namespace

bool plant_in_policies(const std::string& fault, EngineSetup& setup) {
  const std::shared_ptr<Policies> policies = faulty_policies(fault, setup.plan);
  if (policies) setup.policies = policies;
  return policies != nullptr;
}

}  // namespace isograd
