#include <gmock/gmock.h>

#include <set>

#include "harness/plan/cost.hpp"
#include "harness/spec/case.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;

RankPlan plan_of(const Case& c, int rank = 0) { return plan_rank(c.workload, c.layout, make_schedule(c.layout), rank); }

Case case_of(const std::string& model, const std::string& layout, const std::string& precision = "fp32") {
  return resolve_case({{"model", model}, {"layout", layout}, {"precision", precision}});
}

int64_t parameter_count(const std::string& model) {
  return Architecture(case_of(model, "single").workload.model).parameter_count();
}

TEST(Model, PresetsHaveThePublishedSizes) {
  EXPECT_EQ(parameter_count("gpt2-124m"), 124'439'808);
  EXPECT_EQ(parameter_count("llama-1b"), 1'235'814'400);
  EXPECT_EQ(parameter_count("llama-8b"), 8'030'261'248);
  EXPECT_NEAR(static_cast<double>(parameter_count("llama-small")), 5e6, 1e5);
}

TEST(Model, FlopsFollowTheFormula) {
  const Architecture model(case_of("llama-8b", "single").workload.model);
  EXPECT_DOUBLE_EQ(model.flops_per_token(8192), 6.0 * (8'030'261'248 - 128256.0 * 4096) + 12.0 * 32 * 32 * 128 * 8192);
}

TEST(RankPlan, WrapPoliciesCutTheUnits) {
  const auto sizes = [](const std::string& wrap) {
    std::vector<size_t> counts;
    for (const Unit& unit : plan_of(case_of("llama-tiny", "fsdp=2,wrap=" + wrap)).units)
      counts.push_back(unit.segments.size());
    return counts;
  };
  EXPECT_THAT(sizes("whole"), ElementsAre(10));
  EXPECT_THAT(sizes("block"), ElementsAre(1, 2, 2, 2, 2, 1));
  EXPECT_THAT(sizes("size:100000"), ElementsAre(5, 5));
  EXPECT_EQ(sizes("size:1").size(), 10);
}

TEST(RankPlan, FsdpPrefetchesOneUnitAndFreesEach) {
  const RankPlan plan = plan_of(case_of("llama-tiny", "fsdp=2"));
  std::set<int> resident;
  size_t most = 0;
  int gathers = 0;
  for (const Instruction& instruction : plan.program) {
    if (instruction.op == Op::Gather) gathers += static_cast<int>(resident.insert(instruction.target).second);
    if (instruction.op == Op::Release) resident.erase(instruction.target);
    most = std::max(most, resident.size());
  }
  EXPECT_EQ(most, 2);
  EXPECT_TRUE(resident.empty());
  // Six units forward, and the four blocks again: the head stays for its backward, and the embedding is not needed.
  EXPECT_EQ(gathers, 10);
}

TEST(RankPlan, EachUnitIsReducedOnceAndDuringBackward) {
  const RankPlan plan = plan_of(case_of("llama-tiny", "ddp=2,accumulate=4"));
  const auto is = [](Op op) { return [op](const Instruction& instruction) { return instruction.op == op; }; };
  EXPECT_EQ(std::ranges::count_if(plan.program, is(Op::Reduce)), std::ssize(plan.units));
  const auto first = std::ranges::find_if(plan.program, is(Op::Reduce));
  EXPECT_EQ(std::count_if(first, plan.program.end(), is(Op::Backward)), 9);
}

TEST(RankPlan, ATiedEmbeddingIsOnBothEndStagesAndInTheNormOnce) {
  const Case c = case_of("gpt2-tiny", "pp=3,ddp=2");
  EXPECT_EQ(plan_of(c, 2).unit_of[0], -1);
  for (const int rank : {0, 4}) {
    const RankPlan plan = plan_of(c, rank);
    const Bucket& bucket = plan.units[plan.unit_of[0]].buckets.back();
    EXPECT_THAT(bucket.copies.ranks, ElementsAre(0, 1, 4, 5));
    EXPECT_EQ(bucket.in_norm, rank == 0);
  }
}

TEST(Cost, StateFollowsTheZeroPapersFormulas) {
  const auto parameters = static_cast<double>(parameter_count("llama-8b"));
  const std::vector<double> bytes_a_parameter = {16, 8 + 8 / 64.0, 4 + 12 / 64.0, 16 / 64.0};
  for (int zero = 0; zero < 4; ++zero) {
    const Case c = case_of("llama-8b", fmt::format("ddp=64,zero={}", zero));
    const PredictedMemory memory = predict_memory(c.workload, plan_of(c));
    EXPECT_NEAR(static_cast<double>(memory.peak() - memory.transient) / parameters, bytes_a_parameter[zero], 1e-5);
  }
}

TEST(Cost, DdpSendsTheModelTwiceLessItsOwnShare) {
  const Case c = case_of("llama-8b", "ddp=8");
  EXPECT_DOUBLE_EQ(predict_traffic(c.workload, plan_of(c)).bytes_sent, 2 * 7 / 8.0 * 4 * 8'030'261'248);
}

TEST(Cost, EveryRankCostsWhatItsClassDoes) {
  const Case c = resolve_case({{"model", "gpt2-tiny"}, {"layout", "pp=2,hsdp=2x3,tp=4,sp=on"}, {"batch", 29}});
  size_t ranks = 0;
  for (const RankClass& alike : plan_classes(c.workload, c.layout, make_schedule(c.layout))) {
    ranks += alike.ranks.size();
    for (const int rank : alike.ranks) {
      EXPECT_EQ(predict_memory(c.workload, plan_of(c, rank)).peak(), predict_memory(c.workload, alike.plan).peak());
      EXPECT_EQ(predict_traffic(c.workload, plan_of(c, rank)).payloads,
                predict_traffic(c.workload, alike.plan).payloads);
    }
  }
  EXPECT_EQ(ranks, 48);
}

}  // namespace
}  // namespace isograd
