#include "reports/terminal.hpp"

#include <algorithm>
#include <iomanip>

#include "harness/support/table.hpp"
#include "harness/support/text.hpp"
#include "reports/writers.hpp"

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
  return wrap(cat("In ", count_of(cases, "case"), ", gradients such as ", example,
                  " are close to their rounding in size, so they are not judged."));
}

std::string expectation_text(const CaseResult& result) {
  if (result.expected == Status::Pass) return "";
  const std::string with = result.expected_findings.empty() ? "" : " with " + join(result.expected_findings, " or ");
  return wrap(cat(result.as_expected ? "expected" : "the suite expects", ' ', status_name(result.expected), with, ": ",
                  result.expected_reason),
              "  ");
}

}  // namespace

std::string headline(const Verdict& verdict) {
  if (const Finding* cause = verdict.cause()) return cause->code;
  const Check* closest = nullptr;
  for (const Check& check : verdict.checks) {
    if (check.name == "balance" || !check.tolerance_used) continue;
    if (closest == nullptr || check.tolerance_used > closest->tolerance_used) closest = &check;
  }
  return closest == nullptr ? "" : cat(fixed(closest->tolerance_used.value_or(0), 2), ' ', closest->name);
}

std::string outcome_text(const CaseResult& result) {
  std::string status = status_name(result.verdict.status);
  if (result.as_expected) return result.expected == Status::Pass ? status : status + " (expected)";
  for (char& c : status) c = static_cast<char>(std::toupper(c));
  return result.expected == Status::Pass ? status : status + " (unexpected)";
}

std::vector<std::string> short_ids(const Results& results) {
  if (results.empty()) return {};
  std::string shared = results.front()->id;
  const auto shorten = [&] { shared.resize(shared.size() < 2 ? 0 : shared.rfind('.', shared.size() - 2) + 1); };
  shorten();
  for (const CaseResult* result : results) {
    while (!result->id.starts_with(shared)) shorten();
  }
  std::vector<std::string> ids;
  ids.reserve(results.size());
  for (const CaseResult* result : results) ids.push_back(result->id.substr(shared.size()));
  return ids;
}

Table results_grid(const Results& results) {
  Table table({"case", ">ranks", "result", "tolerance used", ">grad error", ">tokens/s", ">memory", ">busy"});
  for (const CaseResult* result : results) {
    const Metrics& metrics = result->verdict.metrics;
    const bool marked = result->oversubscribed && metrics.tokens_per_second;
    table.add(
        {result->id, cat(result->world_size), outcome_text(*result), headline(result->verdict),
         cell(metrics.gradient_error, [](double error) { return cat(std::scientific, std::setprecision(1), error); }),
         cell(metrics.tokens_per_second, format_count) + (marked ? "*" : " "),
         cell(metrics.peak_memory_bytes, format_bytes), cell(metrics.device_utilisation, format_percent)});
  }
  return table;
}

std::string results_table(const Results& results) {
  const bool any_shared = std::ranges::any_of(results, [](const CaseResult* result) {
    return result->oversubscribed && result->verdict.metrics.tokens_per_second;
  });
  return results_grid(results).render() +
         (any_shared ? "* Ranks shared cores or GPUs, so this is not the layout's speed.\n" : "") +
         unjudged_note(results);
}

std::string checks_table(const CaseResult& result) {
  if (result.verdict.checks.empty()) return "";
  Table table({"check", "result", ">tolerance used", ""});
  for (const Check& check : result.verdict.checks) {
    constexpr std::array outcomes = {"not run", "pass", "warning", "FAIL"};
    const bool numerical = check.tolerance_used.value_or(0) > 0;
    const std::string where = cat(check.tensor.value_or(""), check.tensor && check.step ? ", " : "",
                                  check.step ? cat("step ", *check.step) : "");
    table.add({check.name, outcomes.at(static_cast<size_t>(check.status)),
               numerical ? significant(check.tolerance_used.value_or(0), 2) : "",
               check.status == CheckStatus::NotRun || where.empty() ? check.note : where});
  }
  const std::optional<double>& error = result.verdict.metrics.gradient_error;
  return cat(printable(result.id), ": ", count_of(result.world_size, "rank"), ", ", printable(result.layout), ", ",
             printable(result.precision),
             error ? cat(", gradients within ", significant(*error, 2), " of one device's") : "", "\n\n",
             table.render(), unjudged_note({&result}));
}

std::string findings_text(const Results& results, const fs::path& folder) {
  std::string text;
  for (const CaseResult* result : results) {
    if (result->as_expected && result->verdict.findings.empty()) continue;
    text += cat('\n', printable(result->id), ": ", outcome_text(*result), '\n');
    for (const Finding& finding : result->verdict.findings) {
      text += wrap(cat(finding.warning ? "warning: " : "", finding.code, ": ", finding.message), "  ");
      if (finding.details.empty()) continue;
      for (const std::string& line : split(finding.details, '\n')) text += cat("    | ", printable(line), '\n');
    }
    text += expectation_text(*result);
    if (result->as_expected) continue;
    text += cat("  reproduce: ", printable(result->reproduce), '\n');
    if (result->folder) text += cat("  evidence:  ", printable((folder / *result->folder).string()), '\n');
  }
  return text;
}

std::string summary_line(const Summary& summary) {
  std::vector<std::string> counts = {cat(summary.pass, " passed")};
  if (summary.fail > 0) counts.push_back(cat(summary.fail, " failed"));
  if (summary.error > 0) counts.push_back(count_of(summary.error, "error"));
  if (summary.unsupported > 0) counts.push_back(cat(summary.unsupported, " unsupported"));
  if (summary.finished < summary.selected) counts.push_back(cat(summary.selected - summary.finished, " not run"));
  std::string line =
      cat(count_of(summary.selected, "case"), " in ", format_seconds(summary.seconds), ": ", join(counts), '.');
  if (summary.unexpected > 0) line += cat(' ', summary.unexpected, " not as expected.");
  if (summary.unexpected == 0 && summary.pass < summary.finished) line += " All as expected.";
  if (summary.stopped) line += cat(" Stopped early: ", *summary.stopped, '.');
  return line;
}

std::string terminal_text(const Report& report) {
  const Results results = report.results();
  const fs::path folder =
      fs::is_directory(report.source) ? fs::path(report.source) : fs::path(report.source).parent_path();
  std::string text;
  if (!results.empty()) text = results.front()->bench ? bench_text(results, folder) : results_table(results);
  return cat(text, findings_text(results, folder), '\n', printable(summary_line(report.summary)), '\n');
}

}  // namespace isograd
