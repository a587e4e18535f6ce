#include <cmath>
#include <set>

#include "harness/support/text.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

struct Column {
  const char* heading;
  std::optional<double> Figures::* figure;
  std::string (*format)(double);
  std::optional<Change> ComparedCase::* change = nullptr;
  const char* better = "less";
  const char* worse = "MORE";
};

/// A few runs stand side by side. Of many, only the baseline and the last have room.
constexpr size_t most_side_by_side = 3;

Strings side_labels(const Comparison& comparison) {
  if (comparison.runs.size() > most_side_by_side) return {"base", comparison.runs.back().label};
  Strings labels;
  for (const ComparedRun& run : comparison.runs) labels.push_back(run.label);
  return labels;
}

void add_cells(const ComparedCase& c, const Column& column, Strings& cells) {
  const std::string workload = c.runs.back().value_or(c.baseline.value_or(Figures{})).workload;
  for (const std::optional<Figures>& side :
       c.runs.size() > most_side_by_side ? std::vector{c.baseline, c.runs.back()} : c.runs) {
    const bool other = side && !workload.empty() && side->workload != workload;
    const std::string mark = column.figure != &Figures::tokens_per_second
                                 ? ""
                                 : (side && side->oversubscribed && side->tokens_per_second ? "*" : " ");
    cells.push_back(other ? "other" + mark : cell(side.value_or(Figures{}).*column.figure, column.format) + mark);
  }
  if (column.change == nullptr) return;
  const std::optional<Change>& change = c.*column.change;
  const bool dull = change && column.change == &ComparedCase::memory && std::abs(change->ratio - 1) < 0.005;
  cells.push_back(change && !dull ? change_text(*change, column.better, column.worse) : "");
}

}  // namespace

const char* verdict_word(ExitStatus status) {
  if (status == ExitStatus::AsExpected) return "Passed";
  return status == ExitStatus::Failed ? "Failed" : "No verdict";
}

const char* verdict_word(const Comparison& comparison) {
  const bool is_noisy = comparison.gate_status == ExitStatus::AsExpected && comparison.has(Code::TooNoisy);
  return is_noisy ? "Too noisy to say" : verdict_word(comparison.gate_status);
}

Table runs_table(const Comparison& comparison) {
  Table table({"run", "role", "started", "report", "outcome"});
  for (const ComparedRun& run : comparison.runs) {
    const char* role = &run == &comparison.runs.back() ? "judged" : "shown";
    table.add({run.label, run.in_baseline ? "baseline" : role, run.started, run.source, summary_line(run.summary)});
  }
  return table;
}

Table environment_table(const Comparison& comparison) {
  Table table({"what differs", "runs", "value"});
  for (const EnvironmentDifference& row : comparison.environment) {
    std::set<std::optional<std::string>> shown;
    for (const std::optional<std::string>& value : row.values) {
      if (!shown.insert(value).second) continue;
      Strings labels;
      for (size_t run = 0; run < row.values.size(); ++run) {
        if (row.values[run] == value) labels.push_back(comparison.runs[run].label);
      }
      table.add({shown.size() == 1 ? row.key : "", join(labels, " "), value.value_or("(none)")});
    }
  }
  return table;
}

std::string speed_heading(const Comparison& comparison) {
  std::set<std::string> units;
  for (const ComparedCase& c : comparison.cases) {
    for (const std::optional<Figures>& run : c.runs) {
      if (run) units.insert(run->counts_samples ? "samples" : "tokens");
    }
  }
  return join(units, " or ") + "/s";
}

Table configurations_table(const Comparison& comparison) {
  Table table({"run", "configuration", ">" + speed_heading(comparison), ">ratio", ">memory", ">ratio"});
  for (const ComparedCase& c : comparison.cases) {
    if (std::ranges::none_of(c.runs, [](const std::optional<Figures>& run) { return run && run->id; })) continue;
    std::optional<Figures> first;
    for (size_t index = 0; index < c.runs.size(); ++index) {
      const std::optional<Figures>& run = c.runs[index];
      if (!run) continue;
      const Figures base = first.value_or(*run);
      first = base;
      const auto ratio = [&](std::optional<double> Figures::* figure) {
        const double value = ((*run).*figure).value_or(NAN) / (base.*figure).value_or(NAN);
        return std::isnan(value) ? "-" : fixed(value, 2);
      };
      table.add({comparison.runs[index].label, run->id.value_or(c.id),
                 cell(run->tokens_per_second, format_count) + (run->oversubscribed ? "*" : " "),
                 ratio(&Figures::tokens_per_second), cell(run->peak_memory_bytes, format_bytes),
                 ratio(&Figures::peak_memory_bytes)});
    }
  }
  return table;
}

Table bandwidths_table(const Comparison& comparison) {
  Table table({"case", "collective", ">bus bandwidth base", ">" + comparison.runs.back().label, ""});
  for (const ComparedCase& c : comparison.cases) {
    for (const ComparedBandwidth& row : c.bandwidths) {
      table.add({&row == &c.bandwidths.front() ? c.id : "", row.collective, format_bytes(row.baseline) + "/s",
                 format_bytes(row.bus_bytes_per_second) + "/s", change_text(row.change, "faster", "SLOWER")});
    }
  }
  return table;
}

Table cases_table(const Comparison& comparison, const std::vector<const ComparedCase*>& cases) {
  const std::string speed = speed_heading(comparison);
  std::vector<Column> columns = {
      {speed.c_str(), &Figures::tokens_per_second, format_count, &ComparedCase::speed, "faster", "SLOWER"},
      {"memory", &Figures::peak_memory_bytes, format_bytes, &ComparedCase::memory},
      {"busy", &Figures::device_utilisation, format_percent},
      {"J/token", &Figures::joules_per_token, [](double joules) { return significant(joules); },
       &ComparedCase::energy}};
  std::erase_if(columns, [&](const Column& column) {
    const auto has = [&](const std::optional<Figures>& run) { return run && (*run).*column.figure; };
    return std::ranges::none_of(cases, [&](const ComparedCase* c) { return std::ranges::any_of(c->runs, has); });
  });
  Strings headings = {"case", "result"};
  for (const Column& column : columns) {
    const char* heading = column.heading;
    for (const std::string& label : side_labels(comparison))
      headings.push_back(">" + trim(fmt::format("{} {}", std::exchange(heading, ""), label)));
    if (column.change != nullptr) headings.emplace_back("");
  }
  Table table(headings);
  for (const ComparedCase* c : cases) {
    const std::optional<Figures>& last = c->runs.back();
    Strings cells = {c->id, last ? last->result : (c->is_stopped() ? "VANISHED" : "-")};
    for (const Column& column : columns) add_cells(*c, column, cells);
    table.add(cells);
  }
  return table;
}

std::string findings_text(const Comparison& comparison) {
  const auto line = [](const Finding& finding) {
    return fmt::format("{}{}: {}", finding.warning ? "note: " : "", finding.code.text(), finding.message);
  };
  // What matters most comes last, where a terminal shows it. Cases with the same to say share a paragraph.
  std::map<std::pair<bool, std::string>, std::vector<const ComparedCase*>> groups;
  for (const ComparedCase& c : comparison.cases) {
    std::string said;
    for (const Finding& finding : c.findings) said += wrap(line(finding), "  ");
    if (!said.empty()) groups[{c.is_stopped(), said}].push_back(&c);
  }
  std::string text;
  for (const auto& [key, group] : groups) {
    Strings ids;
    for (const ComparedCase* c : group) ids.push_back(c->id);
    text += fmt::format("\n{}{}", wrap(some_of(ids, 6)), key.second);
    if (key.first && !group.front()->reproduce.empty())
      text += fmt::format("{}{}\n", group.size() == 1 ? "  reproduce: " : "  reproduce the first: ",
                          printable(group.front()->reproduce));
  }
  for (const Finding& finding : comparison.findings) text += '\n' + wrap(line(finding));
  return text;
}

std::string terminal_text(const Comparison& comparison) {
  std::vector<const ComparedCase*> cases;
  for (const ComparedCase& c : comparison.cases) cases.push_back(&c);
  std::string text = fmt::format(
      "{}\n{}\n{}", runs_table(comparison).render(),
      comparison.environment.empty() ? "The environments are the same.\n" : environment_table(comparison).render(),
      cases_table(comparison, cases).render());
  if (std::ranges::any_of(cases,
                          [](const ComparedCase* c) { return c->runs.back().value_or(Figures{}).oversubscribed; }))
    text += "* Ranks shared cores or GPUs, so this is not the layout's speed.\n";
  for (const Table& table : {configurations_table(comparison), bandwidths_table(comparison)}) {
    if (table.rows().size() > 1) text += '\n' + table.render();
  }
  // In one line, which is the one that a CI's summary or `tail -1` shows.
  return fmt::format("{}{}\n{}\n", text, findings_text(comparison), printable(comparison.verdict));
}

}  // namespace isograd
