#include <algorithm>
#include <cmath>
#include <set>

#include "harness/spec/engines.hpp"
#include "harness/support/error.hpp"
#include "harness/support/table.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

struct Row {
  std::string id;
  const CaseResult& result;

  const std::vector<RankResult>& ranks() const { return result.verdict.ranks; }
  const Metrics& metrics() const { return result.verdict.metrics; }
};

using Rows = std::vector<Row>;

template <class T>
std::optional<double> largest(const Row& row, std::optional<T> RankResult::* figure) {
  std::optional<T> most;
  for (const RankResult& rank : row.ranks()) most = std::max(most, rank.*figure);
  return most;
}

std::string times(double ratio) { return fmt::format("{} times", fixed(ratio, 2)); }

std::string ranks_view(const Rows& rows) {
  Strings headings = {"case", ""};
  size_t widest = 0;
  for (const Row& row : rows) widest = std::max(widest, row.ranks().size());
  for (size_t rank = 0; rank < widest; ++rank) headings.push_back(fmt::format(">rank {}", rank));
  Table table(headings);
  std::string answer;
  for (const Row& row : rows) {
    Strings tokens = {row.id, "tokens"};
    Strings compute = {"", "compute"};
    std::vector<int> idle;
    for (const RankResult& rank : row.ranks()) {
      tokens.push_back(fmt::to_string(rank.tokens));
      compute.push_back(
          cell(rank.compute_seconds, [](double seconds) { return fmt::format("{} ms", fixed(seconds * 1e3, 1)); }));
      if (rank.tokens == 0) idle.push_back(rank.rank);
    }
    table.add(tokens);
    table.add(compute);
    const auto most = std::ranges::max(row.ranks(), {}, &RankResult::tokens).tokens;
    answer += wrap(
        idle.empty() ? fmt::format("{}: all {} ranks work, on up to {} tokens each.", row.id, row.ranks().size(), most)
                     : fmt::format("{}: {} computed nothing; the others did up to {} tokens each.", row.id,
                                   numbered("rank", idle), most));
  }
  return "Each rank's work in one step\n" + table.render("  ") + answer;
}

std::string groups_view(const Rows& rows) {
  Table table({"case", "axis", "ranks that communicated"});
  Strings wrong;
  for (const Row& row : rows) {
    std::map<std::string, std::set<std::vector<int>>> groups;
    for (const RankResult& rank : row.ranks()) {
      for (const auto& [name, members] : rank.groups) groups[name].insert(members);
    }
    groups.erase("norm");
    std::string id = row.id;
    for (const auto& [name, sets] : groups) {
      Strings lists;
      for (const std::vector<int>& members : sets) lists.push_back(fmt::format("[{}]", join(members, ",")));
      table.add({std::exchange(id, ""), name, join(lists, " ")});
    }
    if (row.result.verdict.status != Status::Pass) wrong.push_back(row.id);
  }
  return "Groups\n" + table.render("  ") +
         wrap(wrong.empty() ? fmt::format("All {} layouts ran, and computed what one device does.", rows.size())
                            : fmt::format("Not every layout passed: see {}.", some_of(wrong)));
}

/// One sentence that sets each case's figure against the first case's.
template <class Figure>
std::string against_first(const Rows& rows, const std::string& what, Figure figure) {
  const std::optional<double> first = figure(rows.front());
  Strings parts;
  for (size_t i = 1; i < rows.size(); ++i) {
    const std::optional<double> own = figure(rows[i]);
    const bool comparable = rows[i].result.workload == rows.front().result.workload;
    if (first && own && *first > 0 && comparable)
      parts.push_back(fmt::format("{} under {}", times(*own / *first), rows[i].id));
  }
  return parts.empty() ? ""
                       : wrap(fmt::format("Against {}, {} is {}.", rows.front().id, what, join(parts, ", ", " and ")));
}

std::string memory_view(const Rows& rows) {
  Table table({"case", ">parameters", ">gradients", ">optimizer", ">between steps", ">peak"});
  for (const Row& row : rows) {
    Strings cells = {row.id};
    for (const auto figure : {&RankResult::parameter_bytes, &RankResult::gradient_bytes, &RankResult::optimizer_bytes,
                              &RankResult::resting_memory_bytes, &RankResult::peak_memory_bytes}) {
      cells.push_back(cell(largest(row, figure), format_bytes));
    }
    table.add(cells);
  }
  return "Memory of the fullest rank\n" + table.render("  ") +
         against_first(rows, "memory between steps",
                       [](const Row& row) { return largest(row, &RankResult::resting_memory_bytes); }) +
         against_first(rows, "peak memory",
                       [](const Row& row) { return largest(row, &RankResult::peak_memory_bytes); });
}

std::optional<double> exposed_seconds(const Row& row) { return largest(row, &RankResult::wait_seconds); }

std::string speed_verdict(const Row& first, const Row& row) {
  const std::optional<StepSeconds>& base = first.metrics().step_seconds;
  const std::optional<StepSeconds>& own = row.metrics().step_seconds;
  if (!base || !own || !base->spread || !own->spread || row.result.workload != first.result.workload) return "";
  const double ratio = base->median / own->median;
  const bool clear = std::abs(ratio - 1) > *base->spread + *own->spread;
  return wrap(fmt::format("{} runs at {} the speed of {}{}", row.id, times(ratio), first.id,
                          clear ? "." : ", which is within the spread of their steps: no difference is shown."));
}

std::string speed_view(const Rows& rows) {
  Results results;
  for (const Row& row : rows) results.push_back(&row.result);
  Table table({"case", ">step", ">spread", speed_heading(results), ">exposed communication", ">sent by a rank"});
  Rows own_devices;
  for (const Row& row : rows) {
    const std::optional<StepSeconds>& step = row.metrics().step_seconds;
    table.add({row.id, step ? format_seconds(step->median) : "-", step ? cell(step->spread, format_percent) : "-",
               cell(row.metrics().tokens_per_second, format_count), cell(exposed_seconds(row), format_seconds),
               cell(largest(row, &RankResult::bytes_sent), format_bytes)});
    if (!row.result.oversubscribed) own_devices.push_back(row);
  }
  std::string text = "Speed\n" + table.render("  ");
  if (own_devices.size() < rows.size()) {
    text += wrap(fmt::format("In {} of {} ranks shared cores or GPUs, so no conclusion is drawn from their times.",
                             rows.size() - own_devices.size(), count_of(std::ssize(rows), "case")));
  }
  if (own_devices.empty()) return text;
  for (size_t i = 1; i < own_devices.size(); ++i) text += speed_verdict(own_devices.front(), own_devices[i]);
  return text + against_first(own_devices, "exposed communication", exposed_seconds);
}

std::string curves_view(const Rows& rows) {
  constexpr double threshold = 0.01;
  Table table({"case", "finding", ">steps", ">largest loss gap", "a 1% comparison"});
  int failures = 0;
  int missed = 0;
  for (const Row& row : rows) {
    const Verdict& verdict = row.result.verdict;
    if (verdict.status != Status::Fail || verdict.curve.empty()) continue;
    double gap = 0;
    for (const CurvePoint& point : verdict.curve) {
      const double own = std::abs(point.loss / point.reference_loss - 1);
      gap = std::isnan(own) ? INFINITY : std::max(gap, own);
    }
    ++failures;
    missed += static_cast<int>(gap <= threshold);
    table.add({row.id, verdict.cause()->code.text(), fmt::to_string(verdict.curve.size()),
               fmt::format("{}%", fixed(100 * gap, 3)), gap <= threshold ? "misses it" : "sees it"});
  }
  return "Failed cases' losses against one device's\n" + table.render("  ") +
         wrap(fmt::format("Comparing loss curves to within 1% would have missed {} of these {}.", missed,
                          count_of(failures, "failure")));
}

}  // namespace

std::string view_text(const std::string& view, const Results& results) {
  Rows rows;
  // An engine's cases and scripts have no part of their ids in common.
  for (const bool of_scripts : {false, true}) {
    Results measured = results;
    std::erase_if(measured, [&](const CaseResult* result) {
      return result->verdict.ranks.empty() || (result->engine == script_engine) != of_scripts;
    });
    const Strings ids = short_ids(measured);
    for (size_t i = 0; i < measured.size(); ++i) rows.push_back({ids[i], *measured[i]});
  }
  if (rows.empty()) return fmt::format("No case has measurements for the view \"{}\".\n", view);
  if (view == "ranks") return ranks_view(rows);
  if (view == "groups") return groups_view(rows);
  if (view == "memory") return memory_view(rows);
  if (view == "speed") return speed_view(rows);
  if (view == "curves") return curves_view(rows);
  fail("there is no view {}", quote(view));
}

}  // namespace isograd
