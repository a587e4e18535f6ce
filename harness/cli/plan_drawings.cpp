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

std::string label(const Task& task, int stages, bool names_chunks) {
  const char letter = std::string_view("FBW")[static_cast<size_t>(task.phase)];
  return cat(letter, task.microbatch,
             names_chunks ? std::string(1, static_cast<char>('a' + task.chunk / stages % 26)) : "");
}

}  // namespace

std::string rank_list(const std::vector<int>& ranks) {
  if (ranks.size() <= 6) return cat('[', join(ranks, ","), ']');
  return cat('[', ranks[0], ',', ranks[1], ",...,", ranks.back(), ']');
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
    std::vector<std::string> cells = {stage == gap ? "..." : cat("stage ", stage)};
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

std::string draw_schedule(const Schedule& schedule) {
  const Simulation simulation = simulate(schedule, uniform_cost(schedule), Links::Overlapped);
  const int stages = static_cast<int>(schedule.stages.size());
  const bool names_chunks = schedule.chunks > stages;
  size_t cell = 0;
  for (const TimedTask& timed : simulation.stages.front())
    cell = std::max(cell, label(timed.task, stages, names_chunks).size() + 1);

  constexpr size_t width = 104;
  const size_t length = static_cast<size_t>(simulation.duration) * cell;
  const size_t shown = std::min(length, 3 * (width / cell * cell));
  std::vector<std::pair<std::string, std::string>> lines;
  for (const int stage : shown_positions(stages, 16)) {
    std::string line;
    for (size_t i = 0; i < shown && stage != gap; ++i) line += i % cell == 0 ? '.' : ' ';
    for (size_t i = 0; stage != gap && i < simulation.stages[stage].size(); ++i) {
      const TimedTask& timed = simulation.stages[stage][i];
      std::string text = label(timed.task, stages, names_chunks);
      text.resize(static_cast<size_t>(timed.end - timed.start) * cell - 1, timed.end - timed.start > 1 ? '-' : ' ');
      const size_t start = static_cast<size_t>(timed.start) * cell;
      if (start < shown) line.replace(start, text.size(), text);
    }
    lines.emplace_back(stage == gap ? "..." : cat("stage ", stage), line);
  }

  std::string drawing;
  for (size_t start = 0; start < shown; start += width / cell * cell) {
    Table band({"", ""});
    for (const auto& [name, line] : lines)
      band.add({name, start < line.size() ? line.substr(start, width / cell * cell) : ""});
    drawing += (start > 0 ? "\n" : "") + band.render("  ");
  }
  return shown < length ? cat(drawing, "  (the first ",
                              format_percent(static_cast<double>(shown) / static_cast<double>(length)), " of it)\n")
                        : drawing;
}

}  // namespace isograd
