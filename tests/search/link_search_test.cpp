#include "harness/search/link_search.hpp"

#include <gmock/gmock.h>

#include <bit>
#include <set>

#include "harness/search/vote.hpp"
#include "harness/support/hash.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr PairOutcome quick{Health::Sound, 1e10, 1e10};
constexpr PairOutcome crawling{Health::Sound, 1e8, 1e8};

/// A cluster whose pairs answer as `outcome` says, with a fifth of noise.
struct SimulatedTriage {
  SimulatedTriage(int host_count, int on_each, const std::function<PairOutcome(Pair)>& outcome) {
    for (int rank = 0; rank < host_count * on_each; ++rank) hosts.push_back(rank / on_each);
    LinkSearch search({hosts, [](Pair) { return ""; }, 2});
    const RandomStream noise(1, "links");
    for (std::vector<Pair> round = search.next_round(); !round.empty(); round = search.next_round()) {
      std::set<int> busy;
      for (const Pair& pair : round) {
        EXPECT_TRUE(busy.insert(pair.first).second && busy.insert(pair.second).second);
        PairOutcome own = outcome(pair);
        own.bytes_per_second *= 1 - 0.2 * noise.uniform(exchanges++);
        timeouts += static_cast<int>(own.health == Health::Dead);
        search.take(pair, own);
      }
    }
    rounds = search.rounds();
    links = search.links();
    blames = search.blames();
    excluded = hosts_to_exclude(blames, hosts);
    for (const Blame& blame : blames) EXPECT_TRUE(blame.is_confirmed);
  }

  std::vector<int> hosts;
  int exchanges = 0;
  int timeouts = 0;
  int rounds = 0;
  std::vector<TriagedLink> links;
  std::vector<Blame> blames;
  std::vector<int> excluded;
};

bool leaves(Pair pair, int host, int on_each = 1) {
  return (pair.first / on_each == host) != (pair.second / on_each == host);
}

TEST(Pairing, FewRanksMeetAllOthersAndManyMeetTheirNeighbours) {
  for (int ranks = 1; ranks <= 70; ++ranks) {
    std::set<Pair> met;
    const auto rounds = survey_rounds(ranks, false);
    for (const auto& round : rounds) met.insert(round.begin(), round.end());
    EXPECT_LE(rounds.size(), 2 * std::bit_width(static_cast<unsigned>(ranks - 1)) + 1) << ranks;
    for (int rank = 1; rank < ranks; ++rank) EXPECT_TRUE(met.contains({rank - 1, rank})) << ranks;
    EXPECT_EQ(std::ssize(met) == ranks * (ranks - 1) / 2, ranks <= 10) << ranks;
  }
  EXPECT_EQ(survey_rounds(64, true).size(), 63);
}

TEST(Pairing, EachBadHostOrLinkOfASmallClusterIsNamed) {
  for (int hosts = 3; hosts <= 10; ++hosts) {
    for (const PairOutcome bad : {crawling, {Health::Dead}, {Health::Corrupt, 1e10, 1e10}}) {
      for (int host = 0; host < hosts; ++host) {
        const SimulatedTriage cable(hosts, 1, [&](Pair pair) { return leaves(pair, host) ? bad : quick; });
        ASSERT_EQ(cable.blames.size(), 1) << hosts << " " << host;
        EXPECT_THAT(cable.blames[0].ranks, ElementsAre(host));
        EXPECT_LE(cable.timeouts, 4);
        const Pair route = std::minmax(host, (host + 2) % hosts);
        const SimulatedTriage one(hosts, 1, [&](Pair pair) { return pair == route ? bad : quick; });
        ASSERT_EQ(one.blames.size(), 1);
        EXPECT_THAT(one.blames[0].ranks, ElementsAre(route.first, route.second));
        EXPECT_THAT(one.excluded, ElementsAre(route.second));
      }
    }
  }
}

TEST(Pairing, ADeadCableBetweenTwoHostsIsNeitherOnesFault) {
  const SimulatedTriage two(2, 4, [](Pair pair) { return leaves(pair, 0, 4) ? PairOutcome{Health::Dead} : quick; });
  EXPECT_THAT(two.excluded, ElementsAre(1));
  for (const Blame& blame : two.blames) EXPECT_EQ(blame.ranks.size(), 2);
}

TEST(Pairing, WhatPassesOrOnlyLostItsCoreIsNotBlamed) {
  std::set<Pair> tried;
  const SimulatedTriage passing(
      8, 1, [&](Pair pair) { return leaves(pair, 3) && tried.insert(pair).second ? crawling : quick; });
  EXPECT_THAT(passing.blames, IsEmpty());
  const SimulatedTriage loaded(
      8, 1, [](Pair pair) { return pair.first == 6 ? PairOutcome{Health::Sound, 1e8, 1e10} : quick; });
  EXPECT_THAT(loaded.blames, IsEmpty());
  EXPECT_EQ(std::ranges::count(loaded.links, Health::Doubtful, &TriagedLink::health), 1);
}

TEST(Pairing, RoundsGrowWithTheLogarithmOfTheCluster) {
  for (const auto& [hosts, on_each] : {Pair{8, 1}, {64, 1}, {1024, 1}, {1000, 1}, {1024, 8}}) {
    const int ranks = hosts * on_each;
    const SimulatedTriage healthy(hosts, on_each, [](Pair) { return quick; });
    const SimulatedTriage faulty(hosts, on_each, [&, on_each = on_each](Pair pair) {
      if (leaves(pair, 2, on_each)) return PairOutcome{Health::Dead};
      return leaves(pair, 5, on_each) || pair == Pair{ranks - 2, ranks - 1} ? crawling : quick;
    });
    std::cout << fmt::format("{} hosts of {}: {} rounds if healthy, and {} with three faults\n", hosts, on_each,
                             healthy.rounds, faulty.rounds);
    EXPECT_THAT(healthy.blames, IsEmpty());
    EXPECT_THAT(faulty.excluded, ElementsAre(2, 5, hosts - 1));
    EXPECT_LE(faulty.rounds, 2 * std::bit_width(static_cast<unsigned>(ranks - 1)) + 4);
  }
}

TEST(Pairing, ASlowSwitchCostsOnlyItsOwnHosts) {
  const SimulatedTriage triage(256, 1, [](Pair pair) { return leaves(pair, 3, 16) ? crawling : quick; });
  EXPECT_EQ(triage.excluded.size(), 16);
  for (const int host : triage.excluded) EXPECT_EQ(host / 16, 3);
}

/// A capital is a device's kind, and the letter after it its digest.
Devices devices_of(const std::string& text) {
  Devices devices;
  for (const std::string& word : split(text, ' '))
    devices.push_back({static_cast<int>(devices.size()), "", "", word.substr(0, 1), Health::Sound, word.substr(1)});
  return devices;
}

TEST(Vote, OnlyLikeDevicesOutvoteEachOther) {
  const Devices devices = devices_of("Ax Ax Ay Bz Bz Cw");
  EXPECT_THAT(representatives(devices), ElementsAre(0, 2, 3, 5));
  const Vote vote = count_votes(devices, {});
  EXPECT_THAT(vote.outvoted, ElementsAre(2));
  EXPECT_THAT(vote.overruled, IsEmpty());
  EXPECT_THAT(vote.undecided, IsEmpty());
}

TEST(Vote, TheOracleDecidesATieAndOverrulesAMajority) {
  EXPECT_THAT(count_votes(devices_of("Ax Ay"), {{0, {true}}, {1, {}}}).overruled, ElementsAre(0));
  EXPECT_THAT(count_votes(devices_of("Ax"), {{0, {true}}}).overruled, ElementsAre(0));
  const Vote majority = count_votes(devices_of("Ax Ax Ay"), {{0, {true}}, {2, {}}});
  EXPECT_THAT(majority.overruled, ElementsAre(0, 1));
  EXPECT_THAT(majority.outvoted, IsEmpty());
  EXPECT_THAT(count_votes(devices_of("Ax Ay"), {{0, {}}, {1, {false, false}}}).overruled, ElementsAre(1));
  EXPECT_THAT(count_votes(devices_of("Ax Ay"), {{0, {}}, {1, {}}}).undecided, ElementsAre(0, 1));
  EXPECT_THAT(count_votes(devices_of("Ax Ay"), {{0, {false, false}}, {1, {false, false}}}).undecided,
              ElementsAre(0, 1));
}

TEST(Vote, ADeviceIsTimedOnlyAgainstItsLike) {
  const std::vector<Lag> lags =
      lags_of(devices_of("Ax Ax Bx"), [](const TriagedDevice& one) { return 1.0 + one.rank; });
  ASSERT_EQ(lags.size(), 2);
  EXPECT_EQ(lags[1].seconds / lags[1].usual, 2);
}

}  // namespace
}  // namespace isograd
