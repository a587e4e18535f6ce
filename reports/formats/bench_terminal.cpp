// The tables of `isograd bench`.

#include <cmath>
#include <ranges>
#include <set>

#include "harness/spec/engines.hpp"
#include "harness/support/table.hpp"
#include "harness/support/text.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

std::string two_places(double value) { return fixed(value, 2); }
std::string one_place_percent(double share) { return fmt::format("{}%", fixed(100 * share, 1)); }

template <class Figure>
bool any_has(const Results& results, Figure figure) {
  return std::ranges::any_of(results,
                             [&](const CaseResult* result) { return (result->verdict.metrics.*figure).has_value(); });
}

void add_notes(const CaseResult& result, std::set<std::string>& notes) {
  const Metrics& metrics = result.verdict.metrics;
  const std::optional<StepSeconds>& step = metrics.step_seconds;
  const BenchResult bench = result.bench.value_or(BenchResult{});
  if (step && !bench.settled) notes.insert("? The time was up before the interval came within --margin.");
  if (step && result.oversubscribed) notes.insert("* Ranks shared cores or GPUs, so this is not the layout's speed.");
  if (bench.gated_on)
    notes.insert(fmt::format("{} is too large to judge on one device, so its gate was {}.", printable(result.id),
                             *bench.gated_on));
  if (metrics.mfu)
    notes.insert(fmt::format("MFU in {} is against a {} peak of {} TFLOP/s a rank.", result.precision,
                             bench.peak_source.value_or(""), significant(bench.peak_flops.value_or(0) / 1e12)));
}

std::string speed_table(const Results& results) {
  struct Column {
    const char* heading;
    std::optional<double> Metrics::* figure;
    std::string (*format)(double);
  };
  std::vector<Column> columns = {
      {">MFU", &Metrics::mfu, format_percent},
      {">of limit", &Metrics::share_of_limit, two_places},
      {">scaling", &Metrics::scaling_efficiency, two_places},
      {">J/token", &Metrics::joules_per_token, [](double joules) { return significant(joules); }}};
  std::erase_if(columns, [&](const Column& column) { return !any_has(results, column.figure); });
  Strings headings = {"case", "result", ">step", ">95%", speed_heading(results), ">memory"};
  for (const Column& column : columns) headings.emplace_back(column.heading);
  Table table(headings);
  std::set<std::string> notes;
  for (const CaseResult* result : results) {
    const Metrics& metrics = result->verdict.metrics;
    const std::optional<StepSeconds>& step = metrics.step_seconds;
    const BenchResult bench = result->bench.value_or(BenchResult{});
    Strings cells = {result->id,
                     outcome_text(*result),
                     step ? format_seconds(step->median) : "-",
                     step && step->interval
                         ? fmt::format("+-{}{}", one_place_percent(step->interval->back() / step->median - 1),
                                       bench.settled ? ' ' : '?')
                         : "- ",
                     cell(metrics.tokens_per_second, format_count) + (step && result->oversubscribed ? "*" : " "),
                     cell(metrics.peak_memory_bytes, format_bytes)};
    for (const Column& column : columns) cells.push_back(cell(metrics.*column.figure, column.format));
    table.add(cells);
    add_notes(*result, notes);
  }
  std::string text = table.render();
  for (const std::string& note : notes) text += wrap(note);
  return text;
}

/// "12 ms (10 ms)", with the plan's figure in brackets.
template <class T, class Format>
std::string beside(const std::optional<T>& measured, std::optional<double> planned, Format format) {
  return cell(measured, format) + (planned ? fmt::format(" ({})", format(*planned)) : "");
}

template <class Figure>
std::optional<double> planned(const RankResult& rank, Figure figure) {
  return rank.planned ? std::optional(static_cast<double>((*rank.planned).*figure)) : std::nullopt;
}

std::string rank_tables(const Results& results) {
  constexpr size_t most_ranks = 8;
  Table times({"case", ">rank", ">compute", ">exposed communication", ">bubble", ">sent"});
  const bool reserves = std::ranges::any_of(results, [](const CaseResult* result) {
    return !result->verdict.ranks.empty() && result->verdict.ranks.front().reserved_memory_bytes;
  });
  Table memory({"case", ">rank", ">parameters", ">gradients", ">optimizer", ">peak", reserves ? ">reserved" : ""});
  const Strings ids = short_ids(results);
  bool cut = false;
  for (size_t i = 0; i < results.size(); ++i) {
    const Verdict& verdict = results[i]->verdict;
    if (!verdict.metrics.step_seconds) continue;
    const double step = verdict.metrics.step_seconds->median;
    const std::optional<double> peak = results[i]->bench.value_or(BenchResult{}).peak_flops;
    cut = cut || verdict.ranks.size() > most_ranks;
    for (const RankResult& rank : verdict.ranks | std::views::take(most_ranks)) {
      const auto plan = [&](auto figure) { return planned(rank, figure); };
      const std::string id = rank.rank == 0 ? ids[i] : "";
      const std::optional<double> bubble =
          rank.bubble_seconds ? std::optional(*rank.bubble_seconds / step) : std::nullopt;
      times.add(
          {id, fmt::to_string(rank.rank),
           beside(rank.compute_seconds,
                  rank.planned && peak ? std::optional(rank.planned->flops / *peak) : std::nullopt, format_seconds),
           cell(rank.exposed_seconds, format_seconds), beside(bubble, plan(&PlannedRank::bubble_share), format_percent),
           beside(rank.bytes_sent, plan(&PlannedRank::bytes_sent), format_bytes)});
      memory.add({id, fmt::to_string(rank.rank),
                  beside(rank.parameter_bytes, plan(&PlannedRank::parameter_bytes), format_bytes),
                  beside(rank.gradient_bytes, plan(&PlannedRank::gradient_bytes), format_bytes),
                  beside(rank.optimizer_bytes, plan(&PlannedRank::optimizer_bytes), format_bytes),
                  beside(rank.peak_memory_bytes, plan(&PlannedRank::peak_memory_bytes), format_bytes),
                  reserves ? cell(rank.reserved_memory_bytes, format_bytes) : ""});
    }
  }
  return fmt::format(
      "\nEach rank's step, with the plan's figures in brackets; its compute is at the peak rate\n{}\nEach rank's "
      "memory\n{}{}",
      times.render("  "), memory.render("  "), cut ? "The report has all ranks.\n" : "");
}

/// isograd's own engine against each other one, on the same workload and layout.
std::string engine_table(const Results& results) {
  const std::string& name = engines().front().name;
  Table table({"model", "layout", "against", ">speed", ">memory"});
  std::map<std::pair<std::string, std::string>, std::vector<double>> ratios;
  for (const CaseResult* ours : results) {
    for (const CaseResult* other : results) {
      const Metrics& own = ours->verdict.metrics;
      const Metrics& theirs = other->verdict.metrics;
      if (ours->engine != name || other->engine == name || other->workload != ours->workload ||
          other->layout != ours->layout)
        continue;
      if (!own.tokens_per_second || !theirs.tokens_per_second || ours->oversubscribed) continue;
      const std::string peer = engine_label(other->engine, other->config);
      const double ratio = ratios[{ours->model, peer}].emplace_back(*own.tokens_per_second / *theirs.tokens_per_second);
      table.add({ours->model, ours->layout, peer, two_places(ratio),
                 own.peak_memory_bytes && theirs.peak_memory_bytes
                     ? two_places(static_cast<double>(*own.peak_memory_bytes) /
                                  static_cast<double>(*theirs.peak_memory_bytes))
                     : "-"});
    }
  }
  for (const auto& [key, values] : ratios) {
    double sum = 0;
    for (const double value : values) sum += std::log(value);
    if (values.size() > 1)
      table.add({key.first, "geometric mean", key.second,
                 two_places(std::exp(sum / static_cast<double>(values.size()))), ""});
  }
  return ratios.empty() ? "" : fmt::format("\nThe {} engine's figures over another's\n{}", name, table.render("  "));
}

std::string extras(const CaseResult& result) {
  const BenchResult bench = result.bench.value_or(BenchResult{});
  std::string text;
  if (bench.power) {
    Table table({">limit", ">step", ">energy", ""});
    for (const PowerPoint& point : bench.power->points) {
      table.add({fmt::format("{:g} W", point.limit_watts), format_seconds(point.step_seconds),
                 cell(point.energy_joules, [](double joules) { return significant(joules) + " J"; }),
                 point.limit_watts == bench.power->chosen_watts ? "chosen, for the goal " + bench.power->goal : ""});
    }
    text += fmt::format("\nPower limits for {}\n{}", printable(result.id), table.render("  "));
  }
  if (!bench.collectives.empty()) {
    Strings headings = {"axis", "operation"};
    std::vector<Strings> rows;
    for (const CollectiveResult& row : bench.collectives) {
      if (rows.empty() || rows.back()[1] != row.operation)
        rows.push_back({fmt::format("{} ({})", row.axis, row.ranks), row.operation});
      rows.back().push_back(row.wrong_ranks.empty() ? format_bytes(row.bus_bytes_per_second) + "/s" : "WRONG");
      if (rows.size() == 1) headings.push_back(">" + format_bytes(static_cast<double>(row.bytes)));
    }
    Table table(headings);
    for (const Strings& row : rows) table.add(row);
    text += fmt::format("\nBus bandwidth for {}{}{}", printable(result.id),
                        result.oversubscribed ? ", on shared cores or GPUs\n" : "\n", table.render("  "));
  }
  return text;
}

}  // namespace

std::string bench_text(const Results& results, const fs::path& folder) {
  std::string text = any_has(results, &Metrics::step_seconds) ? rank_tables(results).substr(1) + "\n" : "";
  text += speed_table(results) + engine_table(results);
  std::string timelines;
  for (const CaseResult* result : results) {
    text += extras(*result);
    if (const std::optional<std::string> path = result->bench.value_or(BenchResult{}).timeline)
      timelines += fmt::format("  {}\n", printable((folder / *path).string()));
  }
  return timelines.empty() ? text : fmt::format("{}\nTimelines, for Perfetto\n{}", text, timelines);
}

}  // namespace isograd
