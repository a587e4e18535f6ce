#include <algorithm>
#include <ranges>
#include <set>

#include "harness/plan/rank_plan.hpp"

namespace isograd {
namespace {

using Program = std::vector<Instruction>;
using Units = std::set<int>;

Units units_of(const RankPlan& plan, const Architecture& model, int segment) {
  Units units;
  for (const int parameter : model.segments[segment].parameters) units.insert(plan.unit_of[parameter]);
  units.erase(-1);
  return units;
}

void append_task(Program& program, const Task& task, const Range& segments, int pass) {
  for (int i = 0; i < segments.size(); ++i) {
    if (task.phase == Phase::Forward) {
      program.push_back({Op::Forward, static_cast<int>(segments.begin) + i, pass});
    } else {
      program.push_back(
          {task.phase == Phase::Backward ? Op::Backward : Op::Weights, static_cast<int>(segments.end) - 1 - i, pass});
    }
  }
}

/// The stage's schedule, segment by segment, once for each round of accumulation.
Program compute_and_exchange(const RankPlan& plan, const Schedule& schedule) {
  Program program;
  for (int first = 0; first < plan.layout.passes(); first += plan.layout.microbatches) {
    for (const ScheduleItem& item : schedule.stages[plan.stage]) {
      if (const auto* task = std::get_if<Task>(&item)) {
        append_task(program, *task, plan.chunks[task->chunk], first + task->microbatch);
        continue;
      }
      Instruction exchange{Op::Exchange};
      for (const auto& [send, peer, producer] : std::get<Exchange>(item)) {
        const Range segments = plan.chunks[producer.chunk];
        const bool gradient = producer.phase == Phase::Backward;
        const auto segment = static_cast<int>(gradient ? segments.begin : segments.end);
        exchange.messages.push_back({send, peer, {gradient, segment, first + producer.microbatch}});
      }
      program.push_back(std::move(exchange));
    }
  }
  return program;
}

/// Chunk c routes pass p at tick p + c, and all stages exchange at the end of each tick, so none can wait for ever.
Program survey(const RankPlan& plan, const Architecture& model) {
  const int64_t end = model.end_of_experts();
  const auto chunks =
      static_cast<int>(std::ranges::count_if(plan.chunks, [&](const Range& chunk) { return chunk.begin < end; }));
  const int stages = plan.layout.pp;
  Program program;
  for (int tick = 0; tick < plan.layout.passes() + chunks - 1; ++tick) {
    Instruction exchange{Op::Exchange};
    for (int chunk = std::max(0, tick + 1 - plan.layout.passes()); chunk <= std::min(tick, chunks - 1); ++chunk) {
      const int pass = tick - chunk;
      const Range segments = plan.chunks[chunk].overlap({0, end});
      const bool is_own = chunk % stages == plan.stage;
      for (int64_t i = segments.begin; is_own && i < segments.end; ++i)
        program.push_back({Op::Route, static_cast<int>(i), pass});
      if (chunk + 1 == chunks) continue;
      const Boundary tensor{false, static_cast<int>(segments.end), pass};
      if (is_own) exchange.messages.push_back({true, (chunk + 1) % stages, tensor});
      if ((chunk + 1) % stages == plan.stage) exchange.messages.push_back({false, chunk % stages, tensor});
    }
    if (!exchange.messages.empty()) program.push_back(std::move(exchange));
  }
  return program;
}

/// Reduces each unit once a step, as soon as its gradients are whole.
Program with_reductions(const Program& program, const RankPlan& plan, const Architecture& model) {
  Program reversed;
  Units seen;
  for (const Instruction& instruction : std::views::reverse(program)) {
    if (instruction.op == Op::Backward || instruction.op == Op::Weights) {
      for (const int unit : units_of(plan, model, instruction.target)) {
        if (seen.insert(unit).second) reversed.push_back({Op::Reduce, unit});
      }
    }
    reversed.push_back(instruction);
  }
  return {reversed.rbegin(), reversed.rend()};
}

/// Gathers each unit while the one before it computes, and frees it unless the very next segment needs it.
Program with_gathers(const Program& program, const RankPlan& plan, const Architecture& model) {
  const auto reads_weights = [](const Instruction& instruction) {
    // An embedding's gradient does not depend on the embedding.
    return instruction.op == Op::Forward || instruction.op == Op::Route ||
           (instruction.op == Op::Backward && instruction.target > 0);
  };
  std::vector<Units> needs;
  for (const Instruction& instruction : program) {
    if (reads_weights(instruction)) needs.push_back(units_of(plan, model, instruction.target));
  }
  needs.emplace_back();

  Program result;
  Units resident;
  size_t visit = 0;
  size_t next_change = 0;
  for (const Instruction& instruction : program) {
    if (!reads_weights(instruction)) {
      result.push_back(instruction);
      continue;
    }
    while (next_change <= visit || needs[next_change] == needs[visit]) ++next_change;
    for (const size_t wanted : {visit, next_change}) {
      for (const int unit : needs[wanted]) {
        if (resident.insert(unit).second) result.push_back({Op::Gather, unit});
      }
    }
    result.push_back(instruction);
    for (const int unit : needs[visit]) {
      if (needs[visit + 1].contains(unit)) continue;
      resident.erase(unit);
      result.push_back({Op::Release, unit});
    }
    ++visit;
  }
  return result;
}

}  // namespace

void write_program(RankPlan& plan, const Workload& workload, const Architecture& model, const Schedule& schedule) {
  if (needs_survey(workload, plan.layout)) plan.program = survey(plan, model);
  append(plan.program, with_reductions(compute_and_exchange(plan, schedule), plan, model));
  const auto has_experts = [&](int segment) { return model.segments[segment].kind == SegmentKind::Experts; };
  if (workload.balances() && std::ranges::any_of(plan.segments, has_experts))
    plan.program.insert(std::ranges::find(plan.program, Op::Backward, &Instruction::op), {Op::Count});
  if (plan.layout.zero == 3) plan.program = with_gathers(plan.program, plan, model);
}

}  // namespace isograd
