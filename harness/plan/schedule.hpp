#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "harness/plan/layout.hpp"

// A pipeline cuts the layers into pp × chunks *chunks*; chunk c lives on *stage* c % pp. A *task* is one
// computation of one chunk on one micro-batch. A *transfer* carries a task's result to the neighbouring chunk: an
// activation forward, or its gradient backward. An *exchange* is the sends and receives that a stage issues as one
// group. A *schedule* lists each stage's tasks and exchanges in the order in which the stage issues them.

namespace isograd {

/// Only the zero-bubble schedule has Weights tasks; its Backward tasks then compute input gradients alone.
enum class Phase { Forward, Backward, Weights };

struct Task {
  Phase phase;
  int chunk;
  int microbatch;

  auto operator<=>(const Task&) const = default;
};

struct Transfer {
  bool send;
  int peer;  ///< A stage.
  Task producer;
};

using Exchange = std::vector<Transfer>;
using ScheduleItem = std::variant<Task, Exchange>;

struct Schedule {
  int chunks = 1;  ///< Of the whole pipeline.
  bool splits_backward = false;
  std::vector<std::vector<ScheduleItem>> stages;
};

Schedule make_schedule(const Layout& layout);

struct TimedTask {
  Task task;
  double start;
  double end;
};

struct Simulation {
  std::vector<int> stuck;  ///< Stages that can never finish. Not empty means deadlock.
  std::vector<std::vector<TimedTask>> stages;
  double duration = 0;
  double idle_share = 0;  ///< Of all stages' time together: the bubble.
};

using TaskCost = std::function<double(const Task&)>;

/// Forward costs 1 and the whole backward 2, in every chunk.
TaskCost uniform_cost(const Schedule& schedule);

/// Whether a stage may compute while its exchanges are pending. A schedule that finishes under Blocking also does
/// when they overlap, and then keeps NCCL's rule on the order of calls across communicators too.
enum class Links { Blocking, Overlapped };

/// Runs a schedule under NCCL's rules: a stage's exchanges run one after another, transfers between two stages
/// match by order alone, and a send lasts until it is received. Links take no time.
Simulation simulate(const Schedule& schedule, const TaskCost& cost, Links links);

}  // namespace isograd
