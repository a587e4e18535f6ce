#include <gmock/gmock.h>

#include <fstream>

#include "harness/bench/comparisons.hpp"
#include "harness/bench/perfetto.hpp"
#include "harness/bench/power_choice.hpp"
#include "harness/bench/summary.hpp"
#include "harness/telemetry/rapl.hpp"
#include "harness/workflow/conformance.hpp"

namespace isograd {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;

TEST(PowerChoice, EachGoalHasItsOwnLimit) {
  const std::vector<PowerPoint> points = {
      {700, 1.00, 690}, {550, 1.04, 570}, {400, 1.09, 436}, {250, 1.50, 375}, {100, 4.00, 400}};
  EXPECT_EQ(choose_power_limit(points, {}, 700), 400);
  EXPECT_EQ(choose_power_limit(points, {.slowdown = 1.05}, 700), 550);
  EXPECT_EQ(choose_power_limit(points, {.kind = "time"}, 700), 700);
  EXPECT_EQ(choose_power_limit(points, {.kind = "energy"}, 700), 250);
  // 0.5 E + 350 T is 695, 649, 599.5, 712.5 and 1600; 0.1 E + 630 T is 699, 712.2, 730.3, ...
  EXPECT_EQ(choose_power_limit(points, {.kind = "cost"}, 700), 400);
  EXPECT_EQ(choose_power_limit(points, {.kind = "cost", .eta = 0.1}, 700), 700);
}

TEST(PowerChoice, NeedsEnergyOnlyForTheGoalsThatUseIt) {
  const std::vector<PowerPoint> points = {{700, 1, {}}, {400, 1, {}}};
  EXPECT_EQ(choose_power_limit(points, {.kind = "time"}, 700), 400);
  EXPECT_THROW(choose_power_limit(points, {.kind = "energy"}, 700), std::runtime_error);
}

TEST(StepSeconds, TheIntervalIsOfRoundsNotOfSteps) {
  const StepSeconds one = step_seconds({{1, 2, 3}}).value_or(StepSeconds{});
  EXPECT_EQ(one.median, 2);
  EXPECT_FALSE(one.interval);
  // However many equal steps a round has, rounds that differ by 10% leave 4.3 * 0.1 / sqrt(3).
  const StepSeconds three =
      step_seconds({std::vector(100, 0.9), std::vector(100, 1.0), std::vector(100, 1.1)}).value_or(StepSeconds{});
  EXPECT_THAT(three.interval.value_or(std::vector<double>{}),
              ElementsAre(DoubleNear(0.752, 1e-3), DoubleNear(1.248, 1e-3)));
  EXPECT_FALSE(step_seconds({{1}, {}}));
}

TEST(Scaling, ComparesOnlyCasesThatTrainAlike) {
  std::deque<CaseResult> all;
  std::vector<CaseResult*> results;
  const auto add = [&](const Json& keys, double tokens_per_second) -> const CaseResult& {
    CaseResult& result = *results.emplace_back(&all.emplace_back(describe_case(resolve_case(keys))));
    result.verdict.metrics.tokens_per_second = tokens_per_second;
    result.bench.emplace();
    return result;
  };
  add({{"layout", "single"}}, 100);
  const CaseResult& strong = add({{"layout", "ddp=2"}}, 150);
  const CaseResult& weak = add({{"layout", "fsdp=4"}, {"batch", 64}}, 360);
  const CaseResult& neither = add({{"layout", "ddp=2"}, {"batch", 24}}, 200);
  const CaseResult& other = add({{"layout", "ddp=2"}, {"engine", "pytorch"}}, 200);
  add_scaling(results);
  EXPECT_EQ(strong.verdict.metrics.scaling_efficiency, 0.75);
  EXPECT_EQ(weak.verdict.metrics.scaling_efficiency, 0.9);
  EXPECT_EQ(weak.bench.value_or(BenchResult{}).scaling, "weak");
  EXPECT_FALSE(neither.verdict.metrics.scaling_efficiency);
  EXPECT_FALSE(other.verdict.metrics.scaling_efficiency);
}

TEST(Perfetto, NestsWorkAndGivesOverlappingCallsTheirOwnThreads) {
  const Json timeline = perfetto_timeline({{{"compute", "wait", 1.2, 1.5},
                                            {"compute", "forward", 1, 2},
                                            {"tp", "a", 1, 1.6},
                                            {"tp", "b", 1.5, 1.7},
                                            {"tp", "c", 1.8, 1.9}}});
  std::map<std::string, int> threads;
  for (const Json& event : timeline["traceEvents"]) {
    if (event["ph"] == "X") threads[event["name"].get<std::string>()] = event["tid"].get<int>();
  }
  EXPECT_EQ(threads.at("wait"), threads.at("forward"));
  EXPECT_NE(threads.at("a"), threads.at("b"));
  EXPECT_EQ(threads.at("a"), threads.at("c"));
}

TEST(Rapl, CountsPackagesOnceAndAcrossAWrap) {
  const ScratchFolder root(fs::temp_directory_path());
  const auto zone = [&](const char* folder, const char* name, int64_t microjoules) {
    fs::create_directories(root.path() / folder);
    std::ofstream(root.path() / folder / "name") << name;
    std::ofstream(root.path() / folder / "max_energy_range_uj") << 10'000'000;
    std::ofstream(root.path() / folder / "energy_uj") << microjoules;
  };
  const auto set = [&](int64_t first, int64_t others) {
    zone("intel-rapl:0", "package-0", first);
    zone("intel-rapl:1", "package-1", others);
    zone("intel-rapl:0:0", "core", others);
    zone("intel-rapl-mmio:0", "package-0", others);
  };
  EXPECT_THROW(Rapl{root.path()}, std::runtime_error);
  set(9'000'000, 0);
  Rapl rapl(root.path());
  set(2'000'000, 4'000'000);
  EXPECT_EQ(rapl.joules(), 7);
}

}  // namespace
}  // namespace isograd
