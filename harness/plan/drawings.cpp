#include "harness/plan/drawings.hpp"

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
  if (count > most) append(positions, {gap, count - 1});
  return positions;
}

std::string stage_name(int stage) { return stage == gap ? "..." : fmt::format("stage {}", stage); }

std::string label(const Task& task, const Schedule& schedule) {
  const auto stages = std::ssize(schedule.stages);
  const char letter = std::string_view("FBW")[static_cast<size_t>(task.phase)];
  return fmt::format("{}{}{}", letter, task.microbatch,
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
  if (ranks.size() <= 6) return fmt::format("[{}]", join(ranks, ","));
  const auto uneven = [&](int a, int b) { return b - a != ranks[1] - ranks[0]; };
  const auto jump = std::ranges::adjacent_find(ranks, uneven);
  if (jump == ranks.end()) return fmt::format("[{},{},...,{}]", ranks[0], ranks[1], ranks.back());
  const std::vector<int> first_run(ranks.begin(), jump + 1);
  return fmt::format("{} and {} more", rank_list(first_run), ranks.size() - first_run.size());
}

std::string draw_rank_grid(const Layout& layout) {
  const Mesh mesh(layout);
  Axes across;
  Axes inside;
  for (const Axis axis : mesh.axes_but(Splits::Layers))
    (spec_of(axis).splits == Splits::Rows ? across : inside).push_back(axis);
  const std::vector<int> firsts = mesh.grid(0, across);
  const std::vector<int> columns = shown_positions(layout.dp(), mesh.group(0, inside).size() > 2 ? 5 : 8);
  Strings headings = {""};
  for (const int dp : columns) {
    std::vector<int> indices;
    for (const Axis axis : across) indices.push_back(mesh.index(firsts[std::max(dp, 0)], axis));
    headings.push_back(dp == gap ? "..." : "dp " + (across.empty() ? "0" : join(indices, ".")));
  }
  Table table(headings);
  for (const int stage : shown_positions(layout.pp, 16)) {
    Strings cells = {stage_name(stage)};
    for (const int dp : stage == gap ? std::vector<int>{} : columns) {
      const std::vector<int> ranks = mesh.group(mesh.moved(firsts[std::max(dp, 0)], Axis::Pp, stage), inside).ranks;
      const std::string cell = inside.empty() ? std::to_string(ranks.front()) : rank_list(ranks);
      cells.push_back(dp == gap ? "..." : cell);
    }
    table.add(cells);
  }
  return fmt::format("Ranks{}\n{}", across.size() > 1 ? " (dp is replica.shard)" : "", table.render("  "));
}

std::string draw_cut(const Workload& workload, const Layout& layout) {
  const int64_t parts_a_layer = workload.model.has_attention() ? 2 : 1;
  Strings layers;
  for (const Range& segments : chunk_segments(workload, layout)) {
    const int64_t parts = segments.overlap({1, 1 + workload.model.layers * parts_a_layer}).size();
    layers.push_back(fmt::format("{}{}", parts / parts_a_layer, parts % parts_a_layer > 0 ? ".5" : ""));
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
  Strings parts;
  for (const Table& table : tables) parts.push_back(table.render("  "));
  return join(parts, "\n") + (shown < ticks
                                  ? fmt::format("  (the first {} of it)\n",
                                                format_percent(static_cast<double>(shown) / simulation.duration))
                                  : "");
}

}  // namespace isograd
