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
