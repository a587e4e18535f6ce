#include "harness/launch/postmortem.hpp"

#include <gmock/gmock.h>

#include <csignal>

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

FlightRecord after(const std::vector<std::string>& operations, bool waiting) {
  FlightRecord record;
  record.begin_case();
  record.step = 1;
  for (const std::string& operation : operations) {
    record.awaited = record.add(
        {.group = 7, .bytes = 64, .group_name = ShortText::of("dp_shard"), .operation = ShortText::of(operation)});
  }
  if (waiting) record.activity = FlightRecord::Activity::Waiting;
  return record;
}

RankStates states(const std::vector<FlightRecord>& records) {
  RankStates ranks(records.size());
  for (size_t i = 0; i < records.size(); ++i) ranks[i].record = records[i];
  return ranks;
}

TEST(Postmortem, NamesWhoWaitsAndWhoNeverArrived) {
  // Under NCCL the host does not block, so the same must be found from the counts alone.
  for (const bool host_blocks : {true, false}) {
    const FlightRecord ahead = after({"all_gather", "reduce_scatter"}, host_blocks);
    const RankStates ranks = states({ahead, after({"all_gather"}, false), ahead});
    EXPECT_FALSE(find_mismatch(ranks));
    const Finding hang = explain_hang(ranks, 5);
    EXPECT_THAT(hang.ranks, ElementsAre(1));
    EXPECT_THAT(
        hang.details,
        HasSubstr(
            "ranks 0 and 2: waiting in reduce_scatter (call 2 on dp_shard) at step 1, which rank 1 never reached"));
  }
}

RecordedCall transfer(const char* operation, bool send, int peer) {
  RecordedCall call{.group = 9, .group_name = ShortText::of("pp"), .operation = ShortText::of(operation)};
  (send ? call.sends_to : call.receives_from)[0] = peer;
  return call;
}

/// Two stages whose hosts have queued a whole step: a transfer each way, and then a sum.
RankStates stages(bool second_sends_first, const char* operation, int earlier_calls, bool devices_tell) {
  std::vector<FlightRecord> records;
  for (const int rank : {0, 1}) {
    FlightRecord& record = records.emplace_back(after(std::vector<std::string>(earlier_calls, "all_reduce"), false));
    const bool sends_first = rank == 0 || second_sends_first;
    const int64_t first = record.add(transfer(operation, sends_first, 1 - rank));
    record.add(transfer(operation, !sends_first, 1 - rank));
    record.add({.group = 11, .group_name = ShortText::of("norm"), .operation = ShortText::of("all_gather")});
    if (devices_tell) record.on_device = static_cast<int32_t>(first + 1);
  }
  return states(records);
}

TEST(Postmortem, APipelinesDeadlockOnGpusIsNotBlamedOnALink) {
  const Finding hang = explain_hang(stages(true, "exchange", 300, true), 5);
  EXPECT_THAT(hang.message, HasSubstr("There is a deadlock: ranks 0 and 1 wait for each other"));
  EXPECT_THAT(hang.details,
              HasSubstr("rank 0: waiting in a send to rank 1 on pp at step 1, which rank 1 never matched"));
  EXPECT_THAT(explain_hang(stages(false, "exchange", 300, true), 5).message,
              HasSubstr("No rank is missing from a call, so suspect a link"));
}

TEST(Postmortem, WithoutWordFromTheGpusTheOrderOfTransfersTells) {
  EXPECT_THAT(explain_hang(stages(true, "send", 3, false), 5).message,
              HasSubstr("rank 0 made a send to rank 1 on pp, and rank 1 made a send to rank 0 on pp. Unless"));
  EXPECT_THAT(explain_hang(stages(true, "send", 300, false), 5).message, HasSubstr("do not both send before"));
  EXPECT_THAT(explain_hang(stages(false, "send", 3, false), 5).message, HasSubstr("5.0 s. No rank is missing"));
}

TEST(Postmortem, CollectivesQueuedInDifferentOrdersAreADeadlock) {
  std::vector<FlightRecord> records(2, after({}, false));
  for (const unsigned rank : {0U, 1U}) {
    for (const uint64_t group : {7 + 2 * rank, 9 - 2 * rank})
      records[rank].add({.group = group, .group_name = ShortText::of("g"), .operation = ShortText::of("all_reduce")});
    records[rank].on_device = 1;
  }
  EXPECT_THAT(explain_hang(states(records), 5).message, HasSubstr("There is a deadlock: ranks 0 and 1"));
}

TEST(Postmortem, BlamesTheMinorityAtTheFirstDifferentCall) {
  const FlightRecord usual = after({"all_gather", "reduce_scatter", "all_gather"}, true);
  const Finding finding =
      find_mismatch(states({after({"all_gather", "all_gather", "reduce_scatter"}, true), usual, usual}))
          .value_or(Finding{});
  EXPECT_THAT(finding.ranks, ElementsAre(0));
  EXPECT_THAT(finding.message, HasSubstr("call 2 on dp_shard"));
}

TEST(Postmortem, ASignalOutranksThePeersWhoFailedBecauseOfIt) {
  std::vector<FlightRecord> records(3, after({}, false));
  EXPECT_FALSE(find_crash(states(records)));
  records[0].wait_status = 1 << 8;
  records[0].ended_at = 10;
  records[2].wait_status = SIGSEGV;
  records[2].ended_at = 20;
  EXPECT_THAT(find_crash(states(records)).value_or(Finding{}).message,
              HasSubstr("rank 2 was killed by signal 11 (SIGSEGV) at step 1"));
}

TEST(FlightRecord, KeepsTheLatestCalls) {
  const FlightRecord record = after(std::vector<std::string>(300, "all_reduce"), false);
  EXPECT_EQ(record.latest_calls().front().sequence, 300 - FlightRecord::kept_calls + 1);
  EXPECT_EQ(record.latest_calls().back().sequence, 300);
  EXPECT_EQ(record.call(0), nullptr);
}

}  // namespace
}  // namespace isograd
