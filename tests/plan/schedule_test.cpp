#include "harness/plan/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "harness/spec/layout_string.hpp"

namespace isograd {
namespace {

Schedule schedule_of(const std::string& kind, int stages, int microbatches, int chunks = 1) {
  return make_schedule(
      parse_layout(fmt::format("pp={},schedule={},microbatches={},chunks={}", stages, kind, microbatches, chunks)));
}

double bubble(const Schedule& schedule) {
  return simulate(schedule, uniform_cost(schedule), Links::Overlapped).idle_share;
}

bool deadlocks(const Schedule& schedule) {
  return !simulate(schedule, uniform_cost(schedule), Links::Blocking).stuck.empty();
}

void expect_sound(const Schedule& schedule, int microbatches) {
  const Simulation simulation = simulate(schedule, uniform_cost(schedule), Links::Blocking);
  EXPECT_TRUE(simulation.stuck.empty());
  std::multiset<Task> done;
  for (const auto& stage : simulation.stages) {
    for (const TimedTask& timed : stage) done.insert(timed.task);
  }
  EXPECT_EQ(done.size(), std::set(done.begin(), done.end()).size());
  EXPECT_EQ(std::ssize(done), schedule.chunks * microbatches * (schedule.splits_backward ? 3 : 2));
}

TEST(Schedule, EveryKindRunsEachTaskOnceWithNoDeadlock) {
  const std::vector<std::pair<std::string, int>> kinds = {
      {"gpipe", 1}, {"1f1b", 1}, {"zero-bubble", 1}, {"interleaved", 2}, {"interleaved", 3}};
  for (const auto& [kind, chunks] : kinds) {
    for (int stages = 1; stages <= 8; ++stages) {
      for (int microbatches = 1; microbatches <= 18; ++microbatches) {
        SCOPED_TRACE(fmt::format("{} p={} m={} v={}", kind, stages, microbatches, chunks));
        expect_sound(schedule_of(kind, stages, microbatches, chunks), microbatches);
      }
    }
  }
}

TEST(Schedule, BubblesMatchTheClosedForms) {
  for (const int p : {2, 3, 4, 8}) {
    for (const int m : {p, 2 * p, 4 * p}) {
      SCOPED_TRACE(fmt::format("p={} m={}", p, m));
      EXPECT_NEAR(bubble(schedule_of("gpipe", p, m)), (p - 1.0) / (m + p - 1), 1e-12);
      EXPECT_NEAR(bubble(schedule_of("1f1b", p, m)), (p - 1.0) / (m + p - 1), 1e-12);
      EXPECT_NEAR(bubble(schedule_of("interleaved", p, m, 2)), (p - 1.0) / (2 * m + p - 1), 1e-12);
      EXPECT_NEAR(bubble(schedule_of("zero-bubble", p, m)), (p - 1.0) / (3 * m + p - 1), 1e-12);
    }
  }
}

int most_in_flight(const Schedule& schedule) {
  int now = 0;
  int most = 0;
  for (const ScheduleItem& item : schedule.stages.front()) {
    if (const auto* task = std::get_if<Task>(&item))
      most = std::max(most, now += task->phase == Phase::Forward ? 1 : -1);
  }
  return most;
}

TEST(Schedule, OneForwardOneBackwardHoldsOneMicrobatchAStage) {
  EXPECT_EQ(most_in_flight(schedule_of("1f1b", 4, 16)), 4);
  EXPECT_EQ(most_in_flight(schedule_of("gpipe", 4, 16)), 16);
}

TEST(Simulator, StagesThatBothSendFirstDeadlock) {
  Schedule schedule = schedule_of("1f1b", 2, 4);
  ASSERT_FALSE(deadlocks(schedule));
  for (auto& stage : schedule.stages) {
    std::vector<ScheduleItem> ungrouped;
    for (const ScheduleItem& item : stage) {
      if (std::holds_alternative<Task>(item)) {
        ungrouped.push_back(item);
        continue;
      }
      Exchange exchange = std::get<Exchange>(item);
      std::ranges::stable_partition(exchange, &Transfer::send);
      for (const Transfer& transfer : exchange) ungrouped.emplace_back(Exchange{transfer});
    }
    stage = ungrouped;
  }
  EXPECT_TRUE(deadlocks(schedule));
}

TEST(Simulator, TransfersMatchByOrderNotByContent) {
  const Task first{Phase::Forward, 0, 0};
  const Task second{Phase::Forward, 0, 1};
  const auto receiving = [&](const Task& a, const Task& b) {
    return Schedule{
        2,
        false,
        {{first, second, Exchange{{true, 1, first}, {true, 1, second}}}, {Exchange{{false, 0, a}, {false, 0, b}}}}};
  };
  EXPECT_FALSE(deadlocks(receiving(first, second)));
  EXPECT_TRUE(deadlocks(receiving(second, first)));
}

TEST(Simulator, ATaskWhoseInputNeverComesIsStuck) {
  EXPECT_TRUE(deadlocks({2, false, {{Task{Phase::Forward, 0, 0}}, {Task{Phase::Forward, 1, 0}}}}));
}

}  // namespace
}  // namespace isograd
