#include "harness/plan/mesh.hpp"
#include "harness/spec/layout_string.hpp"
#include "tests/support/refusal.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::tuple<int, int, int> data_axes(const std::string& text, std::optional<int> world = {}) {
  const Layout layout = parse_layout(text, world);
  return {layout.replicate, layout.shard, layout.zero};
}

TEST(Layout, EverySpellingOfDataParallelismIsReplicateShardAndZero) {
  EXPECT_EQ(data_axes("ddp=4"), std::tuple(4, 1, 0));
  EXPECT_EQ(data_axes("ddp=4,zero=2"), std::tuple(1, 4, 2));
  EXPECT_EQ(data_axes("fsdp=4"), std::tuple(1, 4, 3));
  EXPECT_EQ(data_axes("hsdp=2x3"), std::tuple(2, 3, 3));
  EXPECT_EQ(data_axes("hsdp=2x3,zero=1"), std::tuple(2, 3, 1));
  EXPECT_EQ(data_axes("dp_replicate=2,dp_shard=3"), std::tuple(2, 3, 3));
  EXPECT_EQ(data_axes("fsdp=1"), std::tuple(1, 1, 0));
}

TEST(Layout, MinusOneTakesTheRanksLeftOver) {
  EXPECT_EQ(parse_layout("fsdp=-1,tp=2", 6).text(), "fsdp=3,tp=2");
  EXPECT_EQ(parse_layout("hsdp=2x-1,tp=2", 8).text(), "hsdp=2x2,tp=2");
  EXPECT_EQ(parse_layout("pp=-1,ddp=2", 8).pp, 4);
}

TEST(Layout, TextIsCanonicalAndParsesBack) {
  const Layout layout = parse_layout(" Order=dp-pp, ZERO=1 ,ddp = 02,pp=2,sp=true,tp=2,");
  EXPECT_EQ(layout.text(), "pp=2,ddp=2,zero=1,tp=2,sp=on,order=dp-pp");
  EXPECT_EQ(layout.slug(), "pp2-ddp2-zero1-tp2-sp-dppp");
  EXPECT_EQ(parse_layout(layout.text()).entries, layout.entries);
  EXPECT_EQ(parse_layout("single").world_size(), 1);
}

TEST(Layout, RefusalsNameTheValueAndTheFix) {
  const std::vector<std::tuple<std::string, std::optional<int>, std::string>> cases = {
      {"dpp=2", {}, "\"dpp\" is not a layout key; did you mean"},
      {"ddp", {}, "is not key=value"},
      {"", {}, "it is empty"},
      {"ddp=0", {}, "ddp is \"0\""},
      {"ddp=two", {}, "ddp is \"two\""},
      {"ddp=99999999999999999999", {}, "whole number from 1"},
      {"ddp=2,dp_replicate=2", {}, "ddp is given twice"},
      {"hsdp=4", {}, "write hsdp=2x4"},
      {"hsdp=2x2,ddp=2", {}, "remove ddp and fsdp"},
      {"fsdp=2,zero=0", {}, "zero=0 shards nothing"},
      {"ddp=2,zero=4", {}, "from 0 to 3"},
      {"ddp=-1", {}, "add --world"},
      {"ddp=-1,tp=-1", 4, "only one degree"},
      {"ddp=-1,tp=2", 5, "does not divide the world size 5"},
      {"ddp=2", 4, "multiply to 2, but the world size is 4"},
      {"ddp=100000,tp=100000", {}, "the limit"},
      {"wrap=size:0", {}, "size:N"},
      {"pp=2,schedule=gpip", {}, "did you mean \"gpipe\""},
      {"pp=2,chunks=2", {}, "add schedule=interleaved"},
      {"order=dp-dp", {}, "each once at most"},
      {"sp=maybe", {}, "use on or off"},
  };
  for (const auto& item : cases) {
    EXPECT_THAT(refusal([&] { parse_layout(std::get<0>(item), std::get<1>(item)); }), HasSubstr(std::get<2>(item)));
  }
}

TEST(Mesh, DefaultOrderIsMegatrons) {
  const Mesh mesh(parse_layout("tp=2,pp=4,ddp=2"));
  EXPECT_THAT(mesh.group(0, {Axis::Tp}).ranks, ElementsAre(0, 1));
  EXPECT_THAT(mesh.group(0, {Axis::Replicate}).ranks, ElementsAre(0, 2));
  EXPECT_THAT(mesh.group(0, {Axis::Pp}).ranks, ElementsAre(0, 4, 8, 12));
}

TEST(Mesh, OrderMovesOnlyTheAxesThatItNames) {
  EXPECT_THAT(Mesh(parse_layout("pp=2,ddp=2,order=dp-pp")).group(2, {Axis::Pp}).ranks, ElementsAre(2, 3));
  const Mesh mesh(parse_layout("pp=2,ddp=2,tp=2,order=tp-pp"));
  EXPECT_THAT(mesh.group(0, {Axis::Tp}).ranks, ElementsAre(0, 4));
  EXPECT_THAT(mesh.group(0, {Axis::Replicate}).ranks, ElementsAre(0, 2));
}

TEST(Mesh, ShardsOfOneReplicaAreNeighbours) {
  const Mesh mesh(parse_layout("hsdp=2x3"));
  EXPECT_THAT(mesh.group(4, {Axis::Shard}).ranks, ElementsAre(3, 4, 5));
  EXPECT_THAT(mesh.group(4, {Axis::Replicate}).ranks, ElementsAre(1, 4));
  EXPECT_EQ(mesh.part(4, Splits::Rows), 4);
}

TEST(Mesh, ExpertsAreCarvedOutOfTheInnermostRanksWithOtherTokens) {
  const Layout layout = parse_layout("hsdp=2x3,cp=2,ep=4");
  EXPECT_EQ(layout.world_size(), 12);
  const Mesh mesh(layout);
  EXPECT_THAT(mesh.expert_group(2).ranks, ElementsAre(2, 3, 8, 9));
  EXPECT_THAT(mesh.with_same_experts(3, mesh.axes()).ranks, ElementsAre(1, 3, 5));
  EXPECT_EQ(layout.copies(), 2);
  EXPECT_EQ(layout.copies(/*of_expert=*/true), 1);
  EXPECT_EQ(parse_layout("fsdp=2,cp=2,ep=-1").text(), "fsdp=2,cp=2,ep=4");
}

TEST(Mesh, EveryContextRankHasAsMuchCausalWork) {
  const Layout layout = parse_layout("cp=3");
  for (int rank = 0; rank < layout.cp; ++rank) {
    int64_t scores = 0;
    for (const Range& piece : layout.positions(rank, 24)) scores += piece.size() * (piece.begin + piece.end + 1) / 2;
    EXPECT_EQ(scores, 24 * 25 / 2 / 3);
  }
}

}  // namespace
}  // namespace isograd
