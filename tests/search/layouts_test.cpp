#include "harness/search/layouts.hpp"

#include <gmock/gmock.h>

#include "harness/search/framework_flags.hpp"

namespace isograd {
namespace {

using testing::Contains;
using testing::HasSubstr;

LinkTimes links_of(int ranks, double bytes_per_second, int on_a_host) {
  LinkTimes times{ranks, on_a_host};
  for (const char* operation : {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"}) {
    for (const int64_t bytes : {1, 1 << 20})
      times.seconds[operation][bytes] = static_cast<double>(bytes) * bus_factor(operation, ranks) / bytes_per_second;
  }
  return times;
}

Strings texts_of(const LayoutList& list) {
  Strings texts;
  for (const RankedLayout& one : list.fitting) texts.push_back(one.layout.text());
  return texts;
}

TEST(Layouts, EachIsSpelledSoThatItParsesBack) {
  const Case c = resolve_case({{"model", "moe-tiny"}});
  const LayoutList list = list_layouts({c.workload, 4}, {false, 1e10, 4});
  for (const char* text : {"ddp=4", "hsdp=2x2,zero=1,ep=4", "fsdp=2,tp=2,sp=on,ep=2", "cp=4,attention=all-to-all"})
    EXPECT_THAT(texts_of(list), Contains(text));
  std::set<std::string> seen;
  for (const auto& [layout, predicted] : list.fitting) {
    const Layout again = resolve_case({{"model", "moe-tiny"}, {"layout", layout.text()}}).layout;
    EXPECT_EQ(again.world_size(), 4);
    EXPECT_EQ(spell_layout(again), spell_layout(layout));
    EXPECT_TRUE(seen.insert(spell_layout(layout)).second);
  }
  EXPECT_EQ(spell_layout(parse_layout("order=tp-pp,tp=2,cp=1,pp=2,ddp=1,sp=off")), "pp=2,tp=2,order=tp-pp");
}

TEST(Layouts, UnderALimitEachFitsAndSomeSaveMemoryToDoSo) {
  const Case c = resolve_case({{"model", "llama-small"}});
  const LayoutList list = list_layouts({c.workload, 2, 100'000'000}, {false, 1e10, 2});
  for (const RankedLayout& one : list.fitting) EXPECT_LE(one.predicted.peak_memory_bytes, 100'000'000);
  EXPECT_THAT(texts_of(list), Contains("tp=2,accumulate=2"));
  EXPECT_THAT(texts_of(list), Contains("fsdp=2,recompute=on"));
  EXPECT_THAT(texts_of(list_layouts({c.workload, 2, 1000}, {false, 1e10, 2})), testing::IsEmpty());
  EXPECT_THAT(texts_of(list_layouts({c.workload, 2, INT64_MAX, {"tp=2"}}, {false, 1e10, 2})),
              testing::UnorderedElementsAre("tp=2", "tp=2,sp=on"));
}

TEST(Layouts, ASlowLinkFavoursAPipelineAndAFastOneDoesNot) {
  const Case c = resolve_case({{"model", "llama-small"}});
  const auto best = [&](double speed) {
    return list_layouts({c.workload, 2}, {false, 5e10, 1, 1, {}, links_of(2, speed, 1)}).fitting.front().layout;
  };
  EXPECT_EQ(best(1e7).pp, 2);
  EXPECT_EQ(best(1e11).pp, 1);
}

TEST(Layouts, AStepIsItsComputeAndWhatItsLinksCannotHide) {
  const Case c = resolve_case({{"model", "llama-small"}, {"layout", "ddp=8"}});
  const double gradient_bytes = 4.0 * static_cast<double>(Architecture(c.workload.model).parameter_count());
  const PredictedStep within = predict_step(c.workload, c.layout, {false, 1e18, 8, 1, links_of(2, 1e9, 2)});
  EXPECT_NEAR(within.seconds() / (2 * 7 / 8.0 * gradient_bytes / 1e9), 1, 1e-3);
  EXPECT_FALSE(within.borrows_links);
  // Four ranks of a ring share a host's link, where each measured pair had a quarter of it.
  const PredictedStep across =
      predict_step(c.workload, c.layout, {false, 1e18, 4, 1, links_of(4, 1e9, 4), links_of(2, 1e7, 1)});
  EXPECT_NEAR(across.seconds() / within.seconds(), 25, 0.1);
  EXPECT_TRUE(predict_step(c.workload, c.layout, {false, 1e18, 4, 1, links_of(2, 1e9, 2)}).borrows_links);
}

TEST(Layouts, OtherFrameworksGetTheSameGlobalBatch) {
  const auto flags = [](const char* layout, int batch) {
    return framework_flags(resolve_case({{"layout", layout}, {"batch", batch}}));
  };
  const std::vector<FrameworkFlags> all = flags("pp=2,ddp=2,zero=1,tp=2,microbatches=4,accumulate=2", 48);
  EXPECT_THAT(all[0].flags,
              HasSubstr("microbatch_size 3 --training.local_batch_size 12 --training.global_batch_size 48"));
  EXPECT_THAT(all[1].flags, HasSubstr("--use-distributed-optimizer --micro-batch-size 3 --global-batch-size 48"));
  EXPECT_THAT(all[2].flags, HasSubstr(R"("train_micro_batch_size_per_gpu":3,"gradient_accumulation_steps":8)"));
  EXPECT_EQ(flags("pp=2,fsdp=2", 16)[2].flags, "");
  for (const FrameworkFlags& uneven : flags("ddp=3", 16)) EXPECT_EQ(uneven.flags, "");
}

}  // namespace
}  // namespace isograd
