#include "harness/plan/schedule.hpp"

#include <algorithm>
#include <deque>
#include <map>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

using Tasks = std::vector<Task>;

/// After `warmup` forward tasks, one forward and one backward in turn. With several chunks, micro-batches go in
/// rounds of one for each stage, and a round visits every chunk before the next round starts.
Tasks alternate(const Layout& layout, int stage, int warmup) {
  // Leaving tasks out of a sound order keeps it sound, so a short last round is planned as a full one.
  const int padded =
      layout.chunks == 1 ? layout.microbatches : (layout.microbatches + layout.pp - 1) / layout.pp * layout.pp;
  const int count = padded * layout.chunks;
  Tasks tasks;
  const auto add = [&](Phase phase, int index) {
    const int visit = index / layout.pp % layout.chunks;
    const int local = phase == Phase::Forward ? visit : layout.chunks - 1 - visit;
    const int microbatch = index / (layout.pp * layout.chunks) * layout.pp + index % layout.pp;
    if (microbatch < layout.microbatches) tasks.push_back({phase, local * layout.pp + stage, microbatch});
  };
  warmup = std::min(warmup, count);
  for (int i = 0; i < count + warmup; ++i) {
    if (i < count) add(Phase::Forward, i);
    if (i >= warmup) add(Phase::Backward, i - warmup);
  }
  return tasks;
}

/// ZB-H1: stage s lets its weight gradients lag by s micro-batches, and they fill what would be its bubble.
Tasks with_lagging_weights(const Tasks& order, int stage) {
  Tasks tasks;
  std::deque<Task> owed;
  for (const Task& task : order) {
    tasks.push_back(task);
    if (task.phase == Phase::Backward) owed.push_back({Phase::Weights, task.chunk, task.microbatch});
    if (std::ssize(owed) > stage) {
      tasks.push_back(owed.front());
      owed.pop_front();
    }
  }
  append(tasks, owed);
  return tasks;
}

Tasks task_order(const Layout& layout, int stage) {
  if (layout.schedule == ScheduleKind::GPipe) return alternate(layout, stage, layout.microbatches);
  const int later_stages = layout.pp - 1 - stage;
  if (layout.chunks > 1) return alternate(layout, stage, 2 * later_stages + (layout.chunks - 1) * layout.pp);
  const Tasks order = alternate(layout, stage, later_stages);
  return layout.schedule == ScheduleKind::ZeroBubble ? with_lagging_weights(order, stage) : order;
}

/// When each task ends if results arrive at once.
std::map<Task, double> end_times(const std::vector<Tasks>& orders, int chunks, const TaskCost& cost) {
  std::map<Task, double> ends;
  std::vector<size_t> next(orders.size());
  std::vector<double> now(orders.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t stage = 0; stage < orders.size(); ++stage) {
      for (; next[stage] < orders[stage].size(); ++next[stage], moved = true) {
        const Task& task = orders[stage][next[stage]];
        const int source = task.chunk + (task.phase == Phase::Forward ? -1 : 1);
        if (task.phase != Phase::Weights && source >= 0 && source < chunks) {
          const auto input = ends.find({task.phase, source, task.microbatch});
          if (input == ends.end()) break;
          now[stage] = std::max(now[stage], input->second);
        }
        ends[task] = now[stage] += cost(task);
      }
    }
  }
  return ends;
}

}  // namespace

TaskCost uniform_cost(const Schedule& schedule) {
  return [split = schedule.splits_backward](const Task& task) {
    return task.phase == Phase::Backward && !split ? 2.0 : 1.0;
  };
}

Schedule make_schedule(const Layout& layout) {
  Schedule schedule{layout.pp * layout.chunks, layout.schedule == ScheduleKind::ZeroBubble, {}};
  std::vector<Tasks> orders(layout.pp);
  for (int stage = 0; stage < layout.pp; ++stage) orders[stage] = task_order(layout, stage);
  const std::map<Task, double> ends = end_times(orders, schedule.chunks, uniform_cost(schedule));

  // Both ends of a transfer issue it at the moment when its producer ends on one ideal clock. Every stage then
  // meets its peers in the same order, which is why no order of tasks needs exchanges written by hand.
  std::vector<std::map<double, Exchange>> exchanges(layout.pp);
  for (const auto& [task, end] : ends) {
    const int consumer = task.chunk + (task.phase == Phase::Forward ? 1 : -1);
    if (task.phase == Phase::Weights || consumer < 0 || consumer >= schedule.chunks) continue;
    const int from = task.chunk % layout.pp;
    const int to = consumer % layout.pp;
    exchanges[from][end].push_back({true, to, task});
    exchanges[to][end].push_back({false, from, task});
  }

  for (int stage = 0; stage < layout.pp; ++stage) {
    std::vector<ScheduleItem>& items = schedule.stages.emplace_back();
    auto next = exchanges[stage].begin();
    for (const Task& task : orders[stage]) {
      if (!ends.contains(task)) fail("the tasks of layout {} wait for each other", layout.text());
      for (; next != exchanges[stage].end() && next->first < ends.at(task); ++next) items.emplace_back(next->second);
      items.emplace_back(task);
    }
    for (; next != exchanges[stage].end(); ++next) items.emplace_back(next->second);
  }
  return schedule;
}

}  // namespace isograd
