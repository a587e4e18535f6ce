// The judge's rules, on made-up steps of two replicas. No rank is started.

#include "harness/judge/checks/checks.hpp"

#include <gmock/gmock.h>

#include "harness/judge/checks/replicas.hpp"

namespace isograd::judge {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Tensors = std::map<std::string, at::Tensor>;

/// Of the baseline, relative to each gradient.
constexpr double rounding_error = 1e-6;

at::Tensor wave(double frequency) { return (at::arange(64, at::kDouble) * frequency + 1).sin(); }

Tensors right() { return {{"a", wave(1)}, {"b", wave(2)}}; }

/// Each gradient plus so many yardsticks of another one.
Tensors moved(Tensors tensors, double yardsticks) {
  for (auto& [name, values] : tensors) values = values + wave(0.7) * (yardsticks * rounding_error);
  return tensors;
}

Tensors scaled(Tensors tensors, double factor) {
  for (auto& [name, values] : tensors) values = values * factor;
  return tensors;
}

Gradients yielding(const Tensors& oracle, double yardsticks = 1) {
  return [oracle, reruns = moved(oracle, yardsticks)](const Visit& visit) {
    for (const auto& [name, values] : oracle) visit({name, 64, {0, 64}, values, {reruns.at(name)}});
  };
}

trace::PieceReader write_step(const fs::path& folder, const std::vector<Tensors>& ranks, double clipped_by) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    std::vector<trace::PieceValues> pieces;
    for (const auto& [name, values] : ranks[rank]) {
      for (const char* kind : {trace::parameter_kind, trace::gradient_kind})
        pieces.push_back({{kind, name, {64}, {{0}, {64}, {0, 64}}, {}}, values, trace::Form::Values});
    }
    trace::Manifest manifest;
    manifest.rank = rank;
    manifest.clipping = {clipped_by};
    manifest.pieces = trace::write_pieces(folder, rank, pieces);
    trace::write_manifest(folder, manifest);
  }
  return {folder, static_cast<int>(ranks.size())};
}

/// A step in which the ranks have these gradients, and one device has right().
class MadeUpStep : public StepReference {
 public:
  explicit MadeUpStep(const std::vector<Tensors>& ranks, double clipped_by = 0)
      : pieces_(write_step(folder_.path(), ranks, clipped_by)),
        case_(resolve_case({{"layout", fmt::format("ddp={}", ranks.size())}})),
        evidence_{0,
                  pieces_,
                  {"a", "b"},
                  {"a", "b"},
                  trace::gradient_kind,
                  {case_.workload, case_.layout},
                  {Mesh(case_.layout), {}},
                  {}} {
    evidence_.partitioning.part_of = {{"a", 0}, {"b", 0}};
  }

  const Evidence& evidence() const override { return evidence_; }
  at::Tensor parameter(const std::string& name, Range span) const override { return evidence_.gradient(name, span); }
  const trace::PieceReader& after() override { return pieces_; }
  bool check_parameters(Ledger& /*ledger*/) override { return true; }
  Gradients gradients(bool /*with_reruns*/) override { return yielding(right()); }
  GradientTolerances::Rounding rounding() const override { return {1, 0, fp32_eps, false, is_coarse}; }
  bool check_forward(const GradientTolerances& /*tolerances*/, Ledger& /*ledger*/) override { return true; }
  std::optional<GradientTolerances> redrawn(const GradientTolerances& /*tolerances*/) override {
    return GradientTolerances(measure(yielding(right(), further_yardsticks), nullptr), rounding());
  }
  std::vector<Hypothesis> hypotheses() override { return {{Code::PartialBatch, "a part", yielding(of_a_part())}}; }
  std::optional<ClipRule> clip_rule(const Gaps& gaps, Ledger& /*ledger*/) const override {
    return ClipRule{subject_norm(gaps), norm_tolerance(fp32_eps)};
  }
  UpdateError update_error(const std::string& name, double /*norm*/) override { return {name == "b" ? 1.01 : 1, {1}}; }
  std::pair<std::string, std::string> explain_update(const Names& /*failing*/, double /*norm*/) override { return {}; }

  static Tensors of_a_part() { return {{"a", wave(3)}, {"b", wave(4)}}; }
  Gaps gaps() { return measure(gradients(true), &evidence_); }
  GradientTolerances tolerances() { return {gaps(), rounding()}; }

  /// The finding, or none if the gradients pass.
  Finding judge_gradients() {
    Ledger ledger;
    const bool holds = check_gradients(*this, gaps(), tolerances(), ledger);
    EXPECT_EQ(holds, !ledger.failed());
    return holds ? Finding{} : ledger.verdict.findings.front();
  }

  bool is_coarse = false;
  double further_yardsticks = 1;

 private:
  ScratchFolder folder_{fs::temp_directory_path()};
  trace::PieceReader pieces_;
  Case case_;
  Evidence evidence_;
};

Finding finding_for(const Tensors& gradients) { return MadeUpStep({gradients, gradients}).judge_gradients(); }

TEST(Gradients, PassUpToKYardsticksAndNoFurther) {
  EXPECT_EQ(finding_for(moved(right(), 0.99 * k)).code.text(), "");
  EXPECT_EQ(finding_for(moved(right(), 1.01 * k)).code, Code::GradientMismatch);
}

TEST(Gradients, AScaleHasATighterToleranceThanEachTensor) {
  EXPECT_EQ(finding_for(scaled(right(), 1 + 4 * rounding_error)).code, Code::GradientScale);
}

TEST(Gradients, AFactorIsNamedByItsDegree) {
  EXPECT_THAT(finding_for(scaled(right(), 2)).message,
              HasSubstr("2 is the dp_replicate degree, so they were probably summed"));
  EXPECT_THAT(finding_for(scaled(right(), 0.5)).message, HasSubstr("divided by it once too often"));
  EXPECT_THAT(finding_for(scaled(right(), 3)).message, HasSubstr("no degree of the layout"));
}

TEST(Gradients, AHypothesisIsNamedOnlyIfItGivesTheNumbers) {
  EXPECT_EQ(finding_for(MadeUpStep::of_a_part()).code, Code::PartialBatch);
  EXPECT_EQ(finding_for(moved(MadeUpStep::of_a_part(), 1000)).code, Code::GradientMismatch);
}

TEST(Gradients, OneWrongElementIsFoundAndNanNeverPasses) {
  const Tensors gradients = right();
  gradients.at("b")[5] += 0.1;
  EXPECT_THAT(finding_for(gradients).message, HasSubstr("A single element is off, number 5"));
  EXPECT_THAT(finding_for(gradients).tensors, ElementsAre("b"));
  gradients.at("b")[5] = NAN;
  EXPECT_EQ(finding_for(gradients).code, Code::NonFinite);
}

TEST(Gradients, FurtherBaselinesExcuseOnlyANarrowMissAndInBf16GiveNoVerdict) {
  const auto code_at = [](double yardsticks, bool is_coarse) {
    MadeUpStep step({moved(right(), yardsticks)});
    step.is_coarse = is_coarse;
    step.further_yardsticks = 100;
    return step.judge_gradients().code;
  };
  EXPECT_EQ(code_at(2 * k, false).text(), "");
  EXPECT_EQ(code_at(2 * k, true), Code::IllConditioned);
  EXPECT_EQ(code_at(1.1 * k * k, false), Code::GradientMismatch);
}

TEST(Replicas, OneBitFailsThemAndTheOutvotedRankIsNamed) {
  const Tensors odd = right();
  odd.at("a").view(at::kLong)[0].bitwise_xor_(1);
  Ledger ledger;
  MadeUpStep sound({right(), right(), right()});
  EXPECT_TRUE(Replicas().check_gradients(sound.evidence(), sound.tolerances(), ledger));
  MadeUpStep step({right(), odd, right()});
  ASSERT_FALSE(Replicas().check_gradients(step.evidence(), step.tolerances(), ledger));
  const Finding& finding = ledger.verdict.findings.front();
  EXPECT_THAT(finding.ranks, ElementsAre(1));
  EXPECT_THAT(finding.tensors, ElementsAre("a"));
  EXPECT_THAT(finding.message, HasSubstr("along the dp_replicate axis"));
}

TEST(Clipping, ANormThatCountsCopiesIsNamed) {
  const double norm = std::hypot(l2(wave(1)), l2(wave(2)));
  Ledger ledger;
  MadeUpStep sound({right(), right()}, norm * (1 + fp32_eps));
  EXPECT_TRUE(check_clipping(sound, sound.gaps(), ledger));
  MadeUpStep step({right(), right()}, norm * std::sqrt(2));
  ASSERT_FALSE(check_clipping(step, step.gaps(), ledger));
  EXPECT_THAT(ledger.verdict.findings.front().message, HasSubstr("copies probably enter the norm repeatedly"));
}

TEST(Update, OnlyTheParametersPastTheirToleranceAreNamed) {
  Ledger ledger;
  MadeUpStep step({right(), right()});
  ASSERT_FALSE(check_update(step, step.gaps(), ledger));
  EXPECT_EQ(ledger.verdict.findings.front().code, Code::UpdateMismatch);
  EXPECT_THAT(ledger.verdict.findings.front().tensors, ElementsAre("b"));
}

/// Three replicas. The last needs these times, where the others need 0.1 s.
Verdict balance_of(const std::vector<double>& seconds, bool gate) {
  std::vector<Manifests> steps;
  for (const double own : seconds) {
    for (trace::Manifest& manifest : steps.emplace_back(3)) {
      manifest.rank = static_cast<int>(&manifest - steps.back().data());
      manifest.tokens = 8;
      manifest.timing = {.step_seconds = manifest.rank == 2 ? own : 0.1};
    }
  }
  Ledger ledger;
  check_balance(steps, {{0, 0, 0}, {}, false, gate}, ledger);
  return ledger.verdict;
}

TEST(Balance, AStragglerIsLateAtEveryStepAndFailsOnlyUnderTheGate) {
  EXPECT_TRUE(balance_of({0.5, 0.19, 0.5}, true).findings.empty());
  const Verdict late = balance_of({0.5, 0.21, 0.5}, false);
  ASSERT_EQ(late.findings.size(), 1);
  EXPECT_THAT(late.findings.front().ranks, ElementsAre(2));
  EXPECT_EQ(late.cause(), nullptr);
  EXPECT_TRUE(balance_of({0.5, 0.21, 0.5}, true).is_caused_by(Code::Straggler));
}

Ledger all_held() {
  Ledger ledger;
  for (const Check& check : ledger.verdict.checks) ledger.score(check.name, 1);
  return ledger;
}

TEST(Ledger, APassNeedsEveryCheckToHaveHeldOrSaidWhyNot) {
  EXPECT_EQ(all_held().close().status, Status::Pass);
  EXPECT_THROW(Ledger().close(), std::runtime_error);
  Ledger silent = all_held();
  EXPECT_FALSE(silent.score("loss", NAN));
  EXPECT_THROW(silent.close(), std::runtime_error);
}

TEST(Ledger, ADoubtIsNoPassAndYieldsToAFailure) {
  Ledger ledger = all_held();
  ledger.doubt({"a"}, 0);
  EXPECT_EQ(Ledger(ledger).close().status, Status::Unsupported);
  ledger.reject("update", {Code::UpdateMismatch, {}});
  const Verdict verdict = ledger.close();
  EXPECT_EQ(verdict.status, Status::Fail);
  EXPECT_TRUE(verdict.is_caused_by(Code::UpdateMismatch));
}

}  // namespace
}  // namespace isograd::judge
