#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "harness/plan/schedule.hpp"

namespace isograd {
namespace {

class Simulator {
 public:
  Simulator(const Schedule& schedule, const TaskCost& cost, Links links)
      : schedule_(schedule), cost_(cost), links_(links), stages_(schedule.stages.size()) {
    result_.stages.resize(stages_.size());
  }

  Simulation run() {
    const int count = static_cast<int>(stages_.size());
    for (bool moved = true; moved;) {
      moved = false;
      for (int stage = 0; stage < count; ++stage) {
        while (issue(stage) || communicate(stage)) moved = true;
      }
    }
    double busy = 0;
    for (int stage = 0; stage < count; ++stage) {
      const Stage& state = stages_[stage];
      if (state.next < schedule_.stages[stage].size() || !state.queue.empty()) result_.stuck.push_back(stage);
      result_.duration = std::max(result_.duration, state.now);
      for (const TimedTask& task : result_.stages[stage]) busy += task.end - task.start;
    }
    result_.idle_share = result_.duration > 0 ? std::max(0.0, 1 - busy / (result_.duration * count)) : 0;
    return result_;
  }

 private:
  struct Pending {
    const Exchange* all;
    Exchange unmatched;
    double time;  ///< When it was issued; later, when its latest transfer was matched.
  };

  struct Stage {
    size_t next = 0;
    double now = 0;
    double link_free = 0;
    std::deque<Pending> queue;
    std::map<Task, double> results;  ///< What this stage has computed or received, and since when.
  };

  /// When the stage has all that the task needs; empty if it does not have it yet.
  std::optional<double> ready(const Stage& state, const Task& task) const {
    std::vector<Task> needs;
    if (task.phase == Phase::Forward && task.chunk > 0)
      needs.push_back({Phase::Forward, task.chunk - 1, task.microbatch});
    if (task.phase == Phase::Weights) needs.push_back({Phase::Backward, task.chunk, task.microbatch});
    if (task.phase == Phase::Backward) {
      needs.push_back({Phase::Forward, task.chunk, task.microbatch});
      if (task.chunk + 1 < schedule_.chunks) needs.push_back({Phase::Backward, task.chunk + 1, task.microbatch});
    }
    double time = state.now;
    for (const Task& need : needs) {
      const auto found = state.results.find(need);
      if (found == state.results.end()) return std::nullopt;
      time = std::max(time, found->second);
    }
    return time;
  }

  bool issue(int stage) {
    Stage& state = stages_[stage];
    if (state.next == schedule_.stages[stage].size()) return false;
    if (links_ == Links::Blocking) {
      if (!state.queue.empty()) return false;
      state.now = std::max(state.now, state.link_free);
    }
    const ScheduleItem& item = schedule_.stages[stage][state.next];
    if (const auto* exchange = std::get_if<Exchange>(&item)) {
      const auto lacks_data = [&](const Transfer& t) { return t.send && !state.results.contains(t.producer); };
      if (std::ranges::any_of(*exchange, lacks_data)) return false;
      state.queue.push_back({exchange, *exchange, state.now});
    } else {
      const Task& task = std::get<Task>(item);
      const std::optional<double> start = ready(state, task);
      if (!start) return false;
      state.results[task] = state.now = *start + cost_(task);
      result_.stages[stage].push_back({task, *start, state.now});
    }
    ++state.next;
    return true;
  }

  /// Matches one transfer of the stage's oldest exchange, or retires that exchange.
  bool communicate(int stage) {
    Stage& state = stages_[stage];
    if (state.queue.empty()) return false;
    Pending& mine = state.queue.front();
    if (mine.unmatched.empty()) {
      state.link_free = mine.time;
      for (const Transfer& transfer : *mine.all) {
        if (!transfer.send) state.results[transfer.producer] = mine.time;
      }
      state.queue.pop_front();
      return true;
    }
    for (const Transfer& transfer : mine.unmatched) {
      if (transfer.send && deliver(stage, transfer.peer)) return true;
    }
    return false;
  }

  bool deliver(int from, int to) {
    if (stages_[to].queue.empty()) return false;
    Pending& sender = stages_[from].queue.front();
    Pending& receiver = stages_[to].queue.front();
    const auto send = std::ranges::find_if(sender.unmatched, [&](const Transfer& t) { return t.send && t.peer == to; });
    const auto receive =
        std::ranges::find_if(receiver.unmatched, [&](const Transfer& t) { return !t.send && t.peer == from; });
    // With no tags, a receive that expects other data would take this send's: count that as stuck too.
    if (receive == receiver.unmatched.end() || receive->producer != send->producer) return false;
    sender.time = receiver.time =
        std::max({sender.time, receiver.time, stages_[from].link_free, stages_[to].link_free});
    sender.unmatched.erase(send);
    receiver.unmatched.erase(receive);
    return true;
  }

  const Schedule& schedule_;
  const TaskCost& cost_;
  Links links_;
  std::vector<Stage> stages_;
  Simulation result_;
};

}  // namespace

Simulation simulate(const Schedule& schedule, const TaskCost& cost, Links links) {
  return Simulator(schedule, cost, links).run();
}

}  // namespace isograd
