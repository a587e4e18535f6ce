#include "harness/cli/plan_drawings.hpp"

#include "harness/plan/mesh.hpp"
#include "harness/support/table.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

constexpr int gap = -1;

/// All positions if they are few, else the first ones, a gap, and the last.
std::vector<int> shown_positions(int count, int most) {
  std::vector<int> positions;
  for (int i = 0; i < (count > most ? most - 2 : count); ++i) positions.push_back(i);
  if (count > most) positions.insert(positions.end(), {gap, count - 1});
  return positions;
}

std::string stage_name(int stage) { return stage == gap ? "..." : cat("stage ", stage); }

std::string label(const Task& task, const Schedule& schedule) {
  const auto stages = std::ssize(schedule.stages);
  const char letter = std::string_view("FBW")[static_cast<size_t>(task.phase)];
  return cat(letter, task.microbatch,
             schedule.chunks > stages ? std::string(1, static_cast<char>('a' + task.chunk / stages % 26)) : "");
}

/// One stage's first `ticks`, each `cell` characters wide.
std::string timeline(const std::vector<TimedTask>& tasks, const Schedule& schedule, size_t ticks, size_t cell) {
  std::string line(ticks * cell, ' ');
  for (size_t tick = 0; tick < ticks; ++tick) line[tick * cell] = '.';
  for (const TimedTask& timed : tasks) {
    const auto start = static_cast<size_t>(timed.start);
    const auto length = static_cast<size_t>(timed.end - timed.start);
    std::string text = label(timed.task, schedule);
    text.resize(length * cell - 1, length > 1 ? '-' : ' ');
    if (start < ticks) line.replace(start * cell, text.size(), text);
  }
  return line;
}

}  // namespace

std::string rank_list(const std::vector<int>& ranks) {
  if (ranks.size() <= 6) return cat('[', join(ranks, ","), ']');
  const auto uneven = [&](int a, int b) { return b - a != ranks[1] - ranks[0]; };
  const auto jump = std::ranges::adjacent_find(ranks, uneven);
  if (jump == ranks.end()) return cat('[', ranks[0], ',', ranks[1], ",...,", ranks.back(), ']');
  const std::vector<int> first_run(ranks.begin(), jump + 1);
  return cat(rank_list(first_run), " and ", ranks.size() - first_run.size(), " more");
}

std::string draw_rank_grid(const Layout& layout) {
  const Mesh mesh(layout);
  const std::vector<int> columns = shown_positions(layout.dp(), layout.tp > 2 ? 5 : 8);
  std::vector<std::string> headings = {""};
  for (const int dp : columns) {
    const bool hybrid = layout.replicate > 1 && layout.shard > 1;
    const std::string name = hybrid ? cat("dp ", dp / layout.shard, '.', dp % layout.shard) : cat("dp ", dp);
    headings.push_back(dp == gap ? "..." : name);
  }
  Table table(headings);
  for (const int stage : shown_positions(layout.pp, 16)) {
    std::vector<std::string> cells = {stage_name(stage)};
    for (const int dp : columns) {
      if (stage == gap) break;
      const int first = mesh.moved(mesh.moved(mesh.moved(0, Axis::Pp, stage), Axis::Replicate, dp / layout.shard),
                                   Axis::Shard, dp % layout.shard);
      if (dp == gap) {
        cells.emplace_back("...");
      } else {
        cells.push_back(layout.tp > 1 ? rank_list(mesh.group(first, {Axis::Tp}).ranks) : cat(first));
      }
    }
    table.add(cells);
  }
  return table.render("  ");
}

std::string draw_cut(const Workload& workload, const Layout& layout) {
  const int64_t parts_a_layer = workload.model.has_attention() ? 2 : 1;
  std::vector<std::string> layers;
  for (const Range& segments : chunk_segments(workload, layout)) {
    const int64_t parts = segments.overlap({1, 1 + workload.model.layers * parts_a_layer}).size();
    layers.push_back(cat(parts / parts_a_layer, parts % parts_a_layer > 0 ? ".5" : ""));
  }
  return join(layers, "+");
}

std::string draw_schedule(const Schedule& schedule) {
  const Simulation simulation = simulate(schedule, uniform_cost(schedule), Links::Overlapped);
  const int stages = static_cast<int>(schedule.stages.size());
  size_t cell = 0;
  for (const TimedTask& timed : simulation.stages.front())
    cell = std::max(cell, label(timed.task, schedule).size() + 1);

  // Up to three bands of equal width.
  const size_t widest = 104 / cell;
  const auto ticks = static_cast<size_t>(simulation.duration);
  const size_t shown = std::min(ticks, 3 * widest);
  const size_t bands = (shown + widest - 1) / widest;
  const size_t width = (shown + bands - 1) / bands * cell;
  std::vector<Table> tables(bands, Table({"", ""}));
  for (const int stage : shown_positions(stages, 16)) {
    const std::string line = stage == gap ? "" : timeline(simulation.stages[stage], schedule, shown, cell);
    for (size_t band = 0; band < bands; ++band) {
      tables[band].add({stage_name(stage), line.substr(std::min(band * width, line.size()), width)});
    }
  }
  std::vector<std::string> parts;
  for (const Table& table : tables) parts.push_back(table.render("  "));
  return join(parts, "\n") +
         (shown < ticks
              ? cat("  (the first ", format_percent(static_cast<double>(shown) / simulation.duration), " of it)\n")
              : "");
}

}  // namespace isograd
