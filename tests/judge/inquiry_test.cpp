#include "harness/judge/inquiry.hpp"

#include <gmock/gmock.h>

namespace isograd::judge {
namespace {

using testing::ElementsAre;

Verdict caused_by(Code code) { return Verdict::without_evidence({.code = code, .message = {}, .step = 1}); }

Verdict passed() {
  Verdict verdict;
  verdict.status = Status::Pass;
  return verdict;
}

Reruns wanted(const Inquiry& inquiry) { return inquiry.wanted().value_or(Reruns{}); }

TEST(Inquiry, APassOrAKnownCauseNeedsNoMoreRuns) {
  for (const Verdict& verdict : {passed(), caused_by(Code::GradientScale)}) {
    Inquiry inquiry("bf16");
    EXPECT_THAT(wanted(inquiry).names, ElementsAre("plain", "nudged-up", "nudged-down"));
    EXPECT_EQ(wanted(inquiry).nudge_as, "bf16");
    inquiry.take(verdict);
    EXPECT_FALSE(inquiry.wanted());
    EXPECT_EQ(inquiry.verdict().status, verdict.status);
  }
}

TEST(Inquiry, AMismatchAsksOnceForPartsOfTheBatchUpToItsStep) {
  Inquiry inquiry("fp32");
  inquiry.take(caused_by(Code::GradientMismatch));
  EXPECT_THAT(wanted(inquiry).names, ElementsAre("last-pass", "first-pass", "first-rank", "last-rank"));
  EXPECT_EQ(wanted(inquiry).last_step, 1);
  inquiry.take(caused_by(Code::GradientMismatch));
  EXPECT_FALSE(inquiry.wanted());
}

TEST(Inquiry, SmallerNudgesAreForSixteenBitsAndNeverGiveAMismatchWithNoCause) {
  Inquiry wide("fp32");
  wide.take(caused_by(Code::IllConditioned));
  EXPECT_FALSE(wide.wanted());

  const auto after = [](const Verdict& tighter) {
    Inquiry inquiry("bf16");
    inquiry.take(caused_by(Code::IllConditioned));
    EXPECT_EQ(wanted(inquiry).nudge_as, "fp32");
    inquiry.take(tighter);
    EXPECT_FALSE(inquiry.wanted());
    return inquiry.verdict();
  };
  EXPECT_EQ(after(passed()).status, Status::Pass);
  EXPECT_TRUE(after(caused_by(Code::GradientScale)).is_caused_by(Code::GradientScale));
  EXPECT_TRUE(after(caused_by(Code::GradientMismatch)).is_caused_by(Code::IllConditioned));
  EXPECT_TRUE(after(caused_by(Code::ForwardMismatch)).is_caused_by(Code::IllConditioned));
}

TEST(Inquiry, AVerdictOutlivesFurtherRunsThatFail) {
  EXPECT_FALSE(Inquiry("fp32").do_without("interrupted by SIGINT"));

  Inquiry inquiry("fp32");
  inquiry.take(caused_by(Code::GradientMismatch));
  EXPECT_TRUE(inquiry.do_without("interrupted by SIGINT"));
  EXPECT_FALSE(inquiry.wanted());
  EXPECT_TRUE(inquiry.verdict().is_caused_by(Code::GradientMismatch));
  EXPECT_NE(inquiry.verdict().find(Code::DiagnosisCutShort), nullptr);
}

TEST(Inquiry, AMismatchWithMasksIsNoVerdictUntilDropoutIsOff) {
  Inquiry inquiry("fp32");
  inquiry.take(caused_by(Code::GradientMismatch), {.has_masks = true});
  EXPECT_EQ(wanted(inquiry).without, "dropout");
  EXPECT_FALSE(Inquiry(inquiry).do_without("interrupted by SIGINT"));
  inquiry.take(passed());
  EXPECT_EQ(inquiry.verdict().status, Status::Pass);
}

TEST(Inquiry, AMeantDifferenceFailsUnlessItIsAcceptedAndHidesNothingElse) {
  const auto after = [](const Verdict& rest, const Strings& accepted) {
    Inquiry inquiry("fp32", accepted);
    inquiry.take(caused_by(Code::LossWeighting));
    EXPECT_THAT(wanted(inquiry).as_split, ElementsAre("loss-weighting"));
    inquiry.take(rest);
    EXPECT_FALSE(inquiry.wanted());
    return inquiry.verdict();
  };
  EXPECT_TRUE(after(passed(), {}).is_caused_by(Code::LossWeighting));
  EXPECT_EQ(after(passed(), {"loss-weighting"}).status, Status::Pass);
  EXPECT_TRUE(after(caused_by(Code::ClipNorm), {}).is_caused_by(Code::ClipNorm));
  EXPECT_TRUE(after(caused_by(Code::GradientMismatch), {"loss-weighting"}).is_caused_by(Code::GradientMismatch));
}

TEST(Inquiry, AHookIsBlamedOnlyIfTheMismatchGoesWithIt) {
  const auto after = [](const Verdict& rest) {
    const Seen seen{.compression = "top_k"};
    Inquiry inquiry("fp32", {"compressed-gradients"});
    inquiry.take(caused_by(Code::GradientMismatch), seen);
    EXPECT_EQ(wanted(inquiry).without, "compression");
    inquiry.take(rest, seen);
    return inquiry.verdict();
  };
  EXPECT_EQ(after(passed()).status, Status::Pass);
  EXPECT_NE(after(passed()).find(Code::CompressedGradients), nullptr);
  EXPECT_TRUE(after(caused_by(Code::GradientMismatch)).is_caused_by(Code::GradientMismatch));
  EXPECT_EQ(after(caused_by(Code::GradientMismatch)).find(Code::CompressedGradients), nullptr);
}

TEST(Inquiry, AHookIsNotBlamedForALossThatCouplesSamples) {
  const Seen seen{.compression = "fp16_compress_hook", .is_joined = true};
  Inquiry coupled("fp32");
  coupled.take(caused_by(Code::GradientMismatch), seen);
  EXPECT_THAT(wanted(coupled).names, testing::Contains("by-rank"));
  Inquiry compressed = coupled;
  coupled.take(caused_by(Code::CoupledSamples), seen);
  coupled.take(passed(), seen);
  EXPECT_TRUE(coupled.verdict().is_caused_by(Code::CoupledSamples));
  EXPECT_EQ(coupled.verdict().find(Code::CompressedGradients), nullptr);
  compressed.take(caused_by(Code::GradientMismatch), seen);
  EXPECT_EQ(wanted(compressed).without, "compression");
}

TEST(Inquiry, AHookIsNotBlamedForWhatSmallerNudgesSettle) {
  const Seen seen{.compression = "bf16_compress_hook"};
  Inquiry inquiry("bf16");
  inquiry.take(caused_by(Code::IllConditioned), seen);
  EXPECT_EQ(wanted(inquiry).without, "");
  inquiry.take(passed(), seen);
  EXPECT_EQ(inquiry.verdict().status, Status::Pass);
}

TEST(Inquiry, SketchesInDoubtAreWrittenWholeAndTheNextTimeAllAre) {
  const Case c = resolve_case({{"sketch", true}, {"whole", "embed.*"}});
  const Verdict doubt = Verdict::without_evidence({Code::SketchUndecided, {}, {}, {"head.weight"}});
  EXPECT_FALSE(second_run(c, caused_by(Code::GradientScale), true));
  EXPECT_THAT(second_run(c, doubt, true).value_or(c).whole, ElementsAre("embed.*", "head.weight"));
  EXPECT_THAT(second_run(c, doubt, false).value_or(c).whole, ElementsAre("*"));
}

}  // namespace
}  // namespace isograd::judge
