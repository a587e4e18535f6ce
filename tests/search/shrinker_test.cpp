#include "harness/search/shrinker.hpp"

#include <gmock/gmock.h>

#include "harness/support/hash.hpp"

namespace isograd {
namespace {

using testing::UnorderedElementsAre;

Case large_case() {
  return resolve_case({{"model", "moe-small"},
                       {"layout", "pp=2,hsdp=2x3,cp=2,tp=2,sp=on,ep=2,schedule=interleaved,recompute=on,order=dp-pp"},
                       {"precision", "fp16"},
                       {"optimizer", "muon"},
                       {"dropout", 0.1},
                       {"packing", true},
                       {"resume_from", "fsdp=2,tp=2"},
                       {"seed", 7},
                       {"steps", 20}});
}

/// With no ranks: `fails` says which cases give the finding.
struct SimulatedShrink {
  explicit SimulatedShrink(const std::function<bool(const Case&)>& fails, Code code = Code::GradientMismatch) {
    const auto run = [&](const std::vector<Case>& cases) {
      std::vector<CaseResult> results(cases.size());
      for (size_t i = 0; i < cases.size(); ++i) {
        results[i].config = cases[i].config;
        results[i].verdict.status = Status::Pass;
        if (fails(cases[i])) results[i].verdict.overrule({code, {}});
      }
      return results;
    };
    Shrinker shrinker(large_case(), code, 10, {run, [&](const CaseResult& kept) { config = kept.config; }});
    reproduces = shrinker.run();
    result = shrinker.progress();
    for (const Ingredient& ingredient : result.needed) needed.push_back(ingredient.name);
  }

  bool reproduces;
  Json config;
  ShrinkResult result;
  Strings needed;
};

TEST(Shrinker, KeepsJustWhatTheFailureNeeds) {
  EXPECT_THAT(SimulatedShrink([](const Case&) { return true; }).needed, testing::IsEmpty());
  const SimulatedShrink odd(
      [](const Case& c) { return c.layout.shard == 3 && c.steps >= 11 && c.workload.dropout > 0; });
  EXPECT_THAT(odd.needed, UnorderedElementsAre("dp_shard=3", "zero=1", "steps=11", "dropout=0.1"));
  EXPECT_EQ(odd.config["layout"], "ddp=3,zero=1");
  EXPECT_EQ(odd.config["model"], "mlp-tiny");
  EXPECT_TRUE(odd.result.is_minimal);
  const SimulatedShrink experts([](const Case& c) { return c.layout.ep > 1 && c.layout.cp > 1 && c.layout.recompute; });
  EXPECT_THAT(experts.needed, UnorderedElementsAre("cp=2", "ep=2", "recompute=on", "model=moe-tiny"));
  const SimulatedShrink resumed([](const Case& c) { return c.resume_from && c.resume_from->tp > 1; });
  EXPECT_THAT(resumed.needed, UnorderedElementsAre("resume_from=tp=2", "steps=2"));
}

TEST(Shrinker, TakesOnlyOneOfTwoIngredientsThatStandInForEachOther) {
  const SimulatedShrink either([](const Case& c) { return c.workload.packing || c.layout.recompute; });
  EXPECT_EQ(either.needed.size(), 1);
}

TEST(Shrinker, RepeatsAFailureThatComesAndGoes) {
  int right = 0;
  constexpr int seeds = 12;
  for (int seed = 0; seed < seeds; ++seed) {
    int64_t draws = 0;
    const RandomStream luck(seed, "flaky");
    const SimulatedShrink flaky([&](const Case& c) { return c.layout.sp && luck.uniform(draws++) < 0.5; });
    right += static_cast<int>(flaky.needed == Strings{"tp=2", "sp=on"} && flaky.result.runs == 20 &&
                              flaky.result.failures < 20 && flaky.result.tries > 1);
  }
  // Five runs in a row fail once in 32 times, and each part that can go is missed once in 20.
  EXPECT_GE(right, seeds - 3);
}

TEST(Shrinker, GivesUpOnAFailureThatNeverComes) {
  const SimulatedShrink never([](const Case&) { return false; });
  EXPECT_FALSE(never.reproduces);
  EXPECT_EQ(never.result.runs, 10);
}

TEST(Shrinker, DoesNotTakeASlowCaseForOneThatHangs) {
  const SimulatedShrink hang([](const Case& c) { return c.layout.pp > 1 || c.timeout < 5; }, Code::Hang);
  EXPECT_THAT(hang.needed, testing::Contains("pp=2"));
}

}  // namespace
}  // namespace isograd
