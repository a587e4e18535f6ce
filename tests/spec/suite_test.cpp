#include "harness/spec/suite.hpp"

#include <set>

#include "harness/spec/fault_catalog.hpp"
#include "tests/support/refusal.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<std::string> ids(const std::vector<Case>& cases) {
  std::vector<std::string> result(cases.size());
  std::ranges::transform(cases, result.begin(), &Case::id);
  return result;
}

std::vector<std::string> ids_of(const std::string& text, const Json& overrides = Json::object()) {
  return ids(parse_suite("test", text, overrides).cases);
}

TEST(Suite, MatricesExpandInOrderWithDefaultsAndExclusions) {
  EXPECT_THAT(ids_of(R"({ // a comment
    "defaults": {"model": "mlp-tiny", "precision": "bf16"},
    "cases": [{"matrix": {"layout": ["ddp=2", "tp=2"], "variant": [{}, {"optimizer": "sgd", "precision": "fp64"}]},
               "exclude": [{"layout": "tp=2", "optimizer": "sgd"}]} /* another */]})"),
              ElementsAre("native.mlp-tiny.bf16.ddp2", "native.mlp-tiny.fp64.ddp2.sgd", "native.mlp-tiny.bf16.tp2"));
}

TEST(Suite, AnOverrideReachesEveryCaseAndMergesTwins) {
  EXPECT_THAT(ids_of(R"({"cases": [{"matrix": {"precision": ["fp32", "bf16"]}}]})", {{"precision", "fp64"}}),
              ElementsAre("native.llama-tiny.fp64.single"));
}

TEST(Suite, RefusalsNameThePlaceTheValueAndTheFix) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{\n\"cases\": [\n{\"layout\" \"ddp=2\"}]}", "line 3"},
      {"", "line 1"},
      {"[]", "must be an object"},
      {R"({"cases": []})", "no list of cases"},
      {R"({"case": [{}]})", R"(did you mean "cases")"},
      {R"({"cases": [{}, {"layuot": "ddp=2"}]})", R"(line 1: "layuot" is not a key of a case; did you mean "layout")"},
      {R"({"cases": [{"seed": 1, "seed": 2}]})", "given twice"},
      {R"({"cases": [{"seed": 1, "matrix": {"seed": [2]}}]})", "given twice"},
      {R"({"cases": [{"precision": ["fp32"]}]})", "move the list into \"matrix\""},
      {R"({"cases": [{"matrix": {"layouts": ["ddp=2"]}}]})", R"(did you mean "layout")"},
      {R"({"cases": [{"matrix": {"seed": []}}]})", "one value or more"},
      {R"({"cases": [{"matrix": {"seed": [1]}, "exclude": [{"seed": 2}]}]})", "removes no case"},
      {R"({"cases": [{}, {"steps": 4}]})", "two cases have the id"},
      {R"({"cases": [{"steps": 2.5}]})", "steps is \"2.5\""},
      {R"({"cases": [{"lr": "nan"}]})", "lr is \"nan\""},
      {R"({"cases": [{"layout": "tp=3"}]})",
       "llama-tiny has 8 attention heads, which 3 does not divide; use tp=2 or tp=4"},
      {R"({"cases": [{"layout": "tp=8"}]})", "4 key-value heads"},
      {R"({"cases": [{"layout": "pp=4,schedule=interleaved"}]})", "--set layers=8"},
      {R"({"cases": [{"layout": "ddp=4,accumulate=2", "batch": 7}]})", "--set batch=8"},
      {R"({"cases": [{"hidden": 60}]})", "8 heads do not divide"},
      {R"({"cases": [{"freeze": "nothing.*"}]})", "matches no parameter"},
      {R"({"cases": [{"freeze": "*"}]})", "nothing to train"},
      {R"({"cases": [{"data": "no such file"}]})", "not a readable file"},
      {R"({"cases": [{"resume_from": "ddp=2", "resume_step": 3, "steps": 3}]})", "nothing would be resumed"},
      {R"({"cases": [{"expect": {"status": "fail"}}]})", "with no reason"},
      {R"({"cases": [{"inject": "leek"}]})", R"(did you mean "leak")"},

      {std::string(100000, '['), "nested more than"},
  };
  for (const auto& item : cases) EXPECT_THAT(refusal([&] { ids_of(item.first); }), HasSubstr(item.second));
}

TEST(Case, ItsConfigResolvesToItself) {
  for (const BuiltinSuite& builtin : builtin_suites()) {
    for (const Case& c : load_suite(std::string(builtin.name), Json::object()).cases) {
      const Case again = resolve_case(c.config);
      EXPECT_EQ(again.id, c.id);
      EXPECT_EQ(again.config, c.config);
      EXPECT_EQ(again.layout.microbatches, c.layout.microbatches);
    }
  }
}

TEST(Case, TheWorkloadHashIgnoresTheLayoutAndNothingThatChangesTheNumbers) {
  const auto hash = [](const Json& keys) { return workload_hash(resolve_case(keys)); };
  const std::string plain = hash({{"layout", "ddp=2"}});
  EXPECT_EQ(hash({{"layout", "tp=2"}, {"timed_steps", 9}}), plain);
  for (const Json& change : {Json{{"seed", 1}}, Json{{"batch", 8}}, Json{{"precision", "bf16"}}, Json{{"dropout", 0.1}},
                             Json{{"freeze", "embed.*"}}}) {
    EXPECT_NE(hash(change), plain);
  }
}

TEST(Case, TheJudgeIsToldNothingOfTheFault) {
  const Json faulty = {
      {"layout", "ddp=2"}, {"inject", "same-batch"}, {"name", "x"}, {"expect", {{"status", "fail"}, {"reason", "y"}}}};
  EXPECT_EQ(subject_config(resolve_case(faulty)), subject_config(resolve_case({{"layout", "ddp=2"}})));
}

TEST(Case, AFaultThatWouldDoNothingIsRefused) {
  const auto verdict = [](const std::string& layout, const std::string& fault) {
    return refusal([&] { require_fault_applies(resolve_case({{"layout", layout}, {"inject", fault}})); });
  };
  EXPECT_EQ(verdict("pp=2", "send-before-receive"), "(accepted)");
  EXPECT_THAT(verdict("pp=2,schedule=gpipe", "send-before-receive"), HasSubstr("send to each other at once"));
  EXPECT_THAT(verdict("ddp=2", "clip-per-stage"), HasSubstr("needs a pipeline"));
  EXPECT_THAT(verdict("tp=2", "bias-per-rank"), HasSubstr("needs a model with biases"));
  EXPECT_THAT(verdict("ddp=4,zero=1", "replicas-unsynced"), HasSubstr("replicas that are not shards"));
}

TEST(Selection, ShardsPartitionASuite) {
  const std::vector<Case> all = load_suite("nightly", Json::object()).cases;
  std::multiset<std::string> seen;
  for (int index = 1; index <= 7; ++index) {
    std::vector<Case> part = all;
    shard_cases(part, fmt::format("{}/7", index));
    EXPECT_NEAR(static_cast<double>(part.size()), static_cast<double>(all.size()) / 7, 1);
    for (const Case& c : part) seen.insert(c.id);
  }
  EXPECT_THAT(ids(all), testing::UnorderedElementsAreArray(seen));
  std::vector<Case> none;
  EXPECT_THAT(refusal([&] { shard_cases(none, "0/7"); }), HasSubstr("from 1 to N"));
}

TEST(BuiltinSuites, NightlyCoversSizesModelsAndPrecisions) {
  const std::vector<Case> cases = load_suite("nightly", Json::object()).cases;
  std::set<int> sizes;
  std::set<std::pair<Family, Precision>> kinds;
  for (const Case& c : cases) {
    sizes.insert(c.world_size());
    kinds.emplace(c.workload.model.family, c.workload.precision);
  }
  EXPECT_GE(cases.size(), 300);
  EXPECT_THAT(sizes, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 16));
  EXPECT_EQ(kinds.size(), 3 * 5);
}

TEST(BuiltinSuites, FaultsHasEveryFaultAndItsTwin) {
  const std::vector<Case> cases = load_suite("faults", Json::object()).cases;
  for (const std::string& fault : fault_names()) {
    const auto faulty = std::ranges::find(cases, fault, &Case::inject);
    ASSERT_NE(faulty, cases.end()) << fault;
    EXPECT_FALSE(faulty->expect.findings.empty()) << fault;
    const auto is_twin = [&](const Case& c) {
      return c.inject.empty() && subject_config(c) == subject_config(*faulty);
    };
    EXPECT_TRUE(std::ranges::any_of(cases, is_twin)) << fault;
  }
}

}  // namespace
}  // namespace isograd
