#include <gmock/gmock.h>

#include <random>

#include "harness/plan/cost.hpp"
#include "harness/spec/case.hpp"
#include "tests/support/refusal.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Case with_large_head(const std::string& layout) {
  return resolve_case({{"model", "llama-small"}, {"vocab", 8000}, {"layout", layout}});
}

std::vector<Range> cut(const Case& c) { return chunk_segments(c.workload, c.layout); }

TEST(Stages, EvenOnesCountLayersAndBalancedOnesAllowForTheHead) {
  const Case even = with_large_head("pp=2");
  const Case balanced = with_large_head("pp=2,stages=balanced");
  EXPECT_THAT(cut(even), ElementsAre(Range{0, 7}, Range{7, 14}));
  EXPECT_EQ(cut(with_large_head("pp=2,stages=even")), cut(even));
  EXPECT_THAT(cut(balanced), ElementsAre(Range{0, 10}, Range{10, 14}));
  EXPECT_LT(predict_bubble(balanced.workload, balanced.layout, make_schedule(balanced.layout)),
            predict_bubble(even.workload, even.layout, make_schedule(even.layout)));
  EXPECT_EQ(balanced.layout.slug(), "pp2-balanced");
}

/// The least cost of the dearest of `count` runs, by trying every cut.
double best_cut(const std::vector<double>& costs, size_t first, int count) {
  if (count == 1) return std::accumulate(costs.begin() + static_cast<int64_t>(first), costs.end(), 0.0);
  double best = std::numeric_limits<double>::infinity();
  double own = 0;
  for (size_t end = first + 1; end < costs.size(); ++end)
    best = std::min(best, std::max(own += costs[end - 1], best_cut(costs, end, count - 1)));
  return best;
}

TEST(Stages, NoCutHasACheaperDearestStageThanTheBalancedOne) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    const bool attends = trial % 3 > 0;
    const int layers = up_to(6);
    const int pp = 1 + up_to(attends ? 2 * layers : layers);
    const Case c = resolve_case(
        {{"model", attends ? "llama-tiny" : "mlp-tiny"},
         {"layers", layers},
         {"ffn", up_to(400)},
         {"vocab", 1 + up_to(trial % 2 == 0 ? 300 : 5000)},
         {"layout", fmt::format("pp={},stages=balanced,recompute={}", pp, trial % 5 == 0 ? "on" : "off")}});
    const Architecture model(c.workload.model);
    std::vector<double> costs;
    for (int segment = 0; segment < std::ssize(model.segments); ++segment) {
      const bool again = c.layout.recompute && segment + 1 < std::ssize(model.segments);
      costs.push_back(model.flops_per_token(segment, c.workload.seq_len) / 3 * (again ? 4 : 3));
    }
    const std::vector<Range> chunks = cut(c);
    ASSERT_EQ(chunks.size(), pp);
    double dearest = 0;
    for (int stage = 0; stage < pp; ++stage) {
      EXPECT_EQ(chunks[stage].begin, stage == 0 ? 0 : chunks[stage - 1].end);
      const double cost = stage_flops_per_token(c.workload, c.layout, stage);
      EXPECT_GT(cost, 0);
      dearest = std::max(dearest, cost);
    }
    EXPECT_EQ(chunks.back().end, std::ssize(costs));
    EXPECT_DOUBLE_EQ(dearest, best_cut(costs, 0, pp)) << c.id;
  }
}

TEST(Stages, StayLevelWhenEachHasManySmallChunks) {
  for (int chunks = 2; chunks <= 8; ++chunks) {
    const Case c =
        resolve_case({{"model", "llama-small"},
                      {"layers", 12},
                      {"layout", fmt::format("pp=2,stages=balanced,schedule=interleaved,chunks={}", chunks)}});
    const double gap = stage_flops_per_token(c.workload, c.layout, 0) - stage_flops_per_token(c.workload, c.layout, 1);
    EXPECT_LE(std::abs(gap), Architecture(c.workload.model).flops_per_token(2, c.workload.seq_len)) << chunks;
  }
}

TEST(Stages, AreRefusedWithTheFix) {
  EXPECT_THAT(refusal([] { parse_layout("pp=2,stages=flops"); }), HasSubstr("use even or balanced"));
  EXPECT_THAT(refusal([] { parse_layout("stages=4"); }), HasSubstr("pp=4 for the number of stages"));
  EXPECT_THAT(refusal([] { with_large_head("pp=14,stages=balanced"); }), HasSubstr("use pp=13 or less"));
}

Payloads payloads(const std::string& layout, const std::string& messages) {
  Json keys = {{"model", "gpt2-tiny"}, {"layout", layout}, {"precision", "bf16"}};
  if (!messages.empty()) keys["comm_precision"] = messages;
  const Case c = resolve_case(keys);
  return predict_traffic(c.workload, plan_rank(c.workload, c.layout, make_schedule(c.layout), 0)).payloads;
}

TEST(Cost, Bf16MessagesHalveActivationsAndWeightsButNotTheirGradients) {
  const Payloads wide = payloads("pp=2,ddp=2,zero=1,tp=2", "");
  const Payloads narrow = payloads("pp=2,ddp=2,zero=1,tp=2", "bf16");
  for (const char* key : {"pp/send", "pp/receive", "tp/all_reduce"}) EXPECT_EQ(2 * narrow.at(key), wide.at(key)) << key;
  EXPECT_EQ(narrow.at("dp_shard/reduce_scatter"), wide.at("dp_shard/reduce_scatter"));
  EXPECT_EQ(2 * narrow.at("dp_shard/all_gather"), narrow.at("dp_shard/reduce_scatter"));
}

}  // namespace
}  // namespace isograd
