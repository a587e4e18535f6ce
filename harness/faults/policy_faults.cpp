#include <set>

#include "harness/faults/faults.hpp"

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

std::shared_ptr<Policies> faulty_policies(const std::string& fault, const RankPlan& plan) {
  const int dp = plan.layout.dp();
  const int passes = plan.layout.passes();
  const auto weighing = [](auto weight) { return std::make_shared<WrongWeight>(weight); };
  // The right weight is each replica's mean times 1/dp, so these two are a lost and a repeated average.
  if (fault == "sum-not-mean") return weighing([=](const PassTokens&, double right) { return right * dp; });
  if (fault == "averaged-twice") return weighing([=](const PassTokens&, double right) { return right / dp; });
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
