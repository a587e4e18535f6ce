#include "reports/formats/terminal.hpp"

#include <algorithm>

#include "harness/spec/engines.hpp"
#include "harness/support/table.hpp"
#include "harness/support/text.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

std::string unjudged_note(const Results& results) {
  int cases = 0;
  std::string example;
  for (const CaseResult* result : results) {
    const auto unjudged = std::ranges::find(result->verdict.gradients, false, &TensorErrors::judged);
    if (unjudged == result->verdict.gradients.end()) continue;
    if (++cases == 1) example = unjudged->name;
  }
  if (cases == 0) return "";
  return wrap(fmt::format("In {}, gradients such as {} are close to their rounding in size, so they are not judged.",
                          count_of(cases, "case"), example));
}

/// Of a single case. A wide layer has only its extremes.
std::string experts_table(const Results& results) {
  if (results.size() != 1 || results.front()->verdict.experts.empty()) return "";
  const std::vector<ExpertLoad>& layers = results.front()->verdict.experts;
  const size_t listed = layers.front().tokens.size() <= 12 ? layers.front().tokens.size() : 0;
  Strings headings = {"tokens a step"};
  for (size_t expert = 0; expert < listed; ++expert)
    headings.push_back(fmt::format(">{}{}", expert == 0 ? "expert " : "", expert));
  if (listed == 0) append(headings, {">idlest expert", ">busiest"});
  Table table(headings);
  for (const auto& [layer, tokens] : layers) {
    if (tokens.empty()) continue;
    Strings cells = {printable(layer)};
    for (const double count : listed > 0 ? tokens : std::vector{std::ranges::min(tokens), std::ranges::max(tokens)})
      cells.push_back(fixed(count, 0));
    cells.resize(headings.size());
    table.add(cells);
  }
  return '\n' + table.render();
}

std::string expectation_text(const CaseResult& result) {
  if (result.expected == Status::Pass) return "";
  const std::string with = result.expected_findings.empty() ? "" : " with " + join(result.expected_findings, " or ");
  return wrap(fmt::format("{} {}{}: {}", result.as_expected ? "expected" : "the suite expects",
                          status_name(result.expected), with, result.expected_reason),
              "  ");
}

/// Of a script.
std::string speed_line(const CaseResult& result) {
  const Metrics& metrics = result.verdict.metrics;
  if (!metrics.step_seconds || !metrics.samples_per_step) return "";
  std::optional<double> waits;
  for (const RankResult& rank : result.verdict.ranks) waits = std::max(waits, rank.wait_share);
  const std::string memory =
      fmt::format(" The fullest rank holds {}{}.", cell(metrics.peak_memory_bytes, format_bytes),
                  waits ? fmt::format(", and one waits for {} of the time", format_percent(*waits)) : "");
  return '\n' + wrap(fmt::format(
                    "A step takes {}{}, for {} samples a second.{}", format_seconds(metrics.step_seconds->median),
                    result.oversubscribed ? " on shared cores" : "", cell(metrics.tokens_per_second, format_count),
                    metrics.peak_memory_bytes || waits ? memory : ""));
}

std::string audit_line(const CaseResult& result) {
  if (!result.audit || result.audit->steps == 0) return "";
  const AuditResult& audit = *result.audit;
  std::string text = fmt::format("{} of {} were checked", audit.checked_steps, count_of(audit.steps, "step"));
  if (audit.launches > 1) text += fmt::format(", over {} launches", audit.launches);
  if (audit.overhead) text += fmt::format(". The hooks took {}% of the time", significant(100 * *audit.overhead, 2));
  if (audit.reduction_factor)
    text += fmt::format(". The gradients are {} times the sum of the ranks' own", significant(*audit.reduction_factor));
  return '\n' + wrap(text + '.');
}

}  // namespace

std::string headline(const Verdict& verdict) {
  if (const Finding* cause = verdict.cause()) return cause->code.text();
  const Check* closest = nullptr;
  for (const Check& check : verdict.checks) {
    if (check.name == "balance" || !check.tolerance_used) continue;
    if (closest == nullptr || check.tolerance_used > closest->tolerance_used) closest = &check;
  }
  return closest == nullptr ? "" : fmt::format("{} {}", fixed(closest->tolerance_used.value_or(0), 2), closest->name);
}

Strings short_ids(const Results& results) {
  if (results.empty()) return {};
  std::string shared = results.front()->id;
  const auto shorten = [&] { shared.resize(shared.size() < 2 ? 0 : shared.rfind('.', shared.size() - 2) + 1); };
  shorten();
  for (const CaseResult* result : results) {
    while (!result->id.starts_with(shared)) shorten();
  }
  Strings ids;
  ids.reserve(results.size());
  for (const CaseResult* result : results) ids.push_back(result->id.substr(shared.size()));
  return ids;
}

Table results_grid(const Results& results) {
  Table table(
      {"case", ">ranks", "result", "tolerance used", ">grad error", speed_heading(results), ">memory", ">busy"});
  for (const CaseResult* result : results) {
    const Metrics& metrics = result->verdict.metrics;
    const bool marked = result->oversubscribed && metrics.tokens_per_second;
    table.add({result->id, fmt::to_string(result->world_size), outcome_text(*result), headline(result->verdict),
               cell(metrics.gradient_error, [](double error) { return fmt::format("{:.1e}", error); }),
               cell(metrics.tokens_per_second, format_count) + (marked ? "*" : " "),
               cell(metrics.peak_memory_bytes, format_bytes), cell(metrics.device_utilisation, format_percent)});
  }
  return table;
}

std::string speed_heading(const Results& results) {
  const auto scripts = std::ranges::count(results, script_engine, &CaseResult::engine);
  return scripts == 0 ? ">tokens/s" : (scripts == std::ssize(results) ? ">samples/s" : ">tokens or samples/s");
}

std::string results_table(const Results& results) {
  const bool any_shared = std::ranges::any_of(results, [](const CaseResult* result) {
    return result->oversubscribed && result->verdict.metrics.tokens_per_second;
  });
  return results_grid(results).render() +
         (any_shared ? "* Ranks shared cores or GPUs, so this is not the layout's speed.\n" : "") +
         unjudged_note(results) + experts_table(results);
}

std::string checks_table(const CaseResult& result) {
  if (result.verdict.checks.empty()) return "";
  Table table({"check", "result", ">tolerance used", ""});
  for (const Check& check : result.verdict.checks) {
    constexpr std::array outcomes = {"not run", "pass", "warning", "FAIL"};
    const bool numerical = check.tolerance_used.value_or(0) > 0;
    const std::string where = fmt::format("{}{}{}", check.tensor.value_or(""), check.tensor && check.step ? ", " : "",
                                          check.step ? fmt::format("step {}", *check.step) : "");
    table.add({check.name, outcomes.at(static_cast<size_t>(check.status)),
               numerical ? significant(check.tolerance_used.value_or(0), 2) : "",
               check.status == CheckStatus::NotRun || where.empty() ? check.note : where});
  }
  const std::optional<double>& error = result.verdict.metrics.gradient_error;
  return fmt::format("{}: {}, {}, {}{}\n\n{}{}{}", printable(result.id), count_of(result.world_size, "rank"),
                     printable(result.layout), printable(result.precision),
                     error ? fmt::format(", gradients within {} of {}", significant(*error, 2),
                                         result.engine == script_engine ? "the reference's" : "one device's")
                           : "",
                     table.render(), unjudged_note({&result}), audit_line(result) + speed_line(result));
}

std::string finding_text(const Finding& finding) {
  std::string text =
      wrap(fmt::format("{}{}: {}", finding.warning ? "warning: " : "", finding.code.text(), finding.message), "  ");
  for (const std::string& line : finding.details.empty() ? Strings{} : split(finding.details, '\n'))
    text += fmt::format("    | {}\n", printable(line));
  return text;
}

std::string findings_text(const Results& results, const fs::path& folder) {
  std::string text;
  for (const CaseResult* result : results) {
    if (result->as_expected && result->verdict.findings.empty()) continue;
    text += fmt::format("\n{}: {}\n", printable(result->id), outcome_text(*result));
    for (const Finding& finding : result->verdict.findings) text += finding_text(finding);
    text += expectation_text(*result);
    if (result->as_expected) continue;
    text += fmt::format("  reproduce: {}\n", printable(result->reproduce));
    if (result->folder) text += fmt::format("  evidence:  {}\n", printable((folder / *result->folder).string()));
  }
  return text;
}

std::string summary_line(const Summary& summary) {
  Strings counts = {fmt::format("{} passed", summary.pass)};
  if (summary.fail > 0) counts.push_back(fmt::format("{} failed", summary.fail));
  if (summary.error > 0) counts.push_back(count_of(summary.error, "error"));
  if (summary.unsupported > 0) counts.push_back(fmt::format("{} unsupported", summary.unsupported));
  if (summary.finished < summary.selected)
    counts.push_back(fmt::format("{} not run", summary.selected - summary.finished));
  std::string line =
      fmt::format("{} in {}: {}.", count_of(summary.selected, "case"), format_seconds(summary.seconds), join(counts));
  if (summary.unexpected > 0) line += fmt::format(" {} not as expected.", summary.unexpected);
  if (summary.unexpected == 0 && summary.pass < summary.finished) line += " All as expected.";
  if (summary.stopped) line += fmt::format(" Stopped early: {}.", *summary.stopped);
  if (summary.is_loaded())
    line += fmt::format(" The machine was loaded: other work took {} of the cores.",
                        format_percent(summary.load.value_or(0)));
  return line;
}

std::string terminal_text(const Report& report) {
  const Results results = report.results();
  const fs::path folder =
      fs::is_directory(report.source) ? fs::path(report.source) : fs::path(report.source).parent_path();
  std::string text = results.empty() ? "" : answer_text(*results.front(), folder);
  if (!text.empty()) {
    return fmt::format("{}{}\n{}\n", text, findings_text({results.begin() + 1, results.end()}, folder),
                       printable(summary_line(report.summary)));
  }
  if (!results.empty()) text = results.front()->bench ? bench_text(results, folder) : results_table(results);
  if (results.size() == 1 && results.front()->audit) text = checks_table(*results.front());
  return fmt::format("{}{}\n{}\n", text, findings_text(results, folder), printable(summary_line(report.summary)));
}

}  // namespace isograd
