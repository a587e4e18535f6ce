#include "harness/support/text.hpp"
#include "reports/compare/environment.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

// GitHub drops a job's summary that is over 1 MiB.
constexpr size_t most_rows = 1000;
constexpr size_t most_findings = 50;

std::string escaped(std::string_view text) {
  const std::string plain = printable(text);
  std::string out;
  for (size_t i = 0; i < plain.size(); ++i) {
    const char c = plain[i];
    const bool links = (c == ':' && plain[i + 1] == '/') ||
                       (c == '.' && lower(out.substr(out.size() < 3 ? 0 : out.size() - 3)) == "www");
    if (links || std::string_view("\\`*_[]<>|&#~$@").find(c) != std::string_view::npos) out += '\\';
    out += c;
  }
  return out;
}

std::string code_block(const std::string& text, const char* language = "") {
  std::string fence = "```";
  while (text.find(fence) != std::string::npos) fence += '`';
  std::string out = fence + language + '\n';
  for (const std::string& line : split(text, '\n')) out += printable(line) + '\n';
  return out + fence + "\n\n";
}

std::string rendered(const Table& table) {
  std::string out;
  for (const Strings& row : table.rows()) {
    for (const std::string& text : row) out += fmt::format("| {} ", escaped(trim(text)));
    out += "|\n";
    if (&row != &table.rows().front()) continue;
    for (const bool right : table.right_aligned()) out += right ? "|--:" : "|---";
    out += "|\n";
  }
  return out + '\n';
}

std::string folded(const std::string& title, const std::string& body) {
  return fmt::format("<details><summary>{}</summary>\n\n{}</details>\n\n", title, body);
}

std::string paragraphs(const std::vector<Finding>& findings) {
  std::string out;
  for (const Finding& finding : findings) {
    out += fmt::format("**{}**{}{}\n\n", escaped(finding.code.text()), finding.warning ? " (warning): " : ": ",
                       escaped(finding.message));
    if (!finding.details.empty()) out += code_block(finding.details);
  }
  return out;
}

/// `cases` has those that matter most first.
template <class Item, class Section, class Tabulate>
std::string findings_and_table(std::vector<const Item*> cases, Section section, Tabulate tabulate) {
  std::string out;
  size_t sections = 0;
  for (const Item* item : cases) {
    const std::string body = section(*item);
    if (!body.empty() && ++sections <= most_findings) out += fmt::format("### {}\n\n{}", escaped(item->id), body);
  }
  if (sections > most_findings)
    out += fmt::format("The page and the JSON have the findings of {} more cases.\n\n", sections - most_findings);
  if (cases.empty()) return out;
  const size_t all = cases.size();
  cases.resize(std::min(all, most_rows));
  const std::string table = rendered(tabulate(cases));
  constexpr size_t few = 25;
  return out +
         (all <= few
              ? table
              : folded(fmt::format("{}{} cases", all > most_rows ? fmt::format("{} of ", most_rows) : "", all), table));
}

std::string lines_block(const std::string& lines, const char* language = "") {
  return code_block(lines.substr(0, lines.find_last_not_of('\n') + 1), language);
}

Table facts_table(const Report& report) {
  Table environment({"", ""});
  for (const auto& [key, value] : environment_facts(report)) environment.add({key, value});
  return environment;
}

/// What `shrink`, `triage` or `tune` has found.
std::string answer_section(const CaseResult& result) {
  if (result.shrink && !result.shrink->needed.empty())
    return escaped(shrink_summary(result)) + "\n\n" + rendered(ingredients_table(*result.shrink));
  if (result.triage) {
    return lines_block(triage_picture(*result.triage, result.oversubscribed && result.device == "cpu")) +
           (result.triage->exclude.empty() ? "" : code_block(exclude_line(*result.triage)));
  }
  if (!result.tune) return "";
  std::string out = escaped(tune_summary(result)) + "\n\n" + rendered(layouts_table(*result.tune));
  for (const auto& [framework, flags, notes] : result.tune->frameworks)
    out += fmt::format("**{}** {}\n\n{}", escaped(framework), escaped(join(notes, " ")),
                       flags.empty() ? "" : code_block(flags));
  return out;
}

}  // namespace

std::string bug_report_text(const Report& report, const CaseResult& result) {
  const ShrinkResult shrink = result.shrink.value_or(ShrinkResult{});
  std::string findings;
  for (const Finding& finding : result.verdict.findings) findings += finding_text(finding);
  // Blocks, and no tables, so that it reads as well in a terminal.
  std::string out =
      fmt::format("# {} under {}\n\n{}This runs it, on {}:\n\n{}", escaped(shrink.finding), escaped(result.layout),
                  lines_block(findings), count_of(result.world_size, "rank"), code_block(result.reproduce, "sh"));
  out += "## Ingredients\n\n" + lines_block((shrink.needed.empty() ? "" : ingredients_table(shrink).render() + '\n') +
                                            wrap(shrink_summary(result)));
  if (!shrink.script_note.empty())
    out += fmt::format("## Without isograd\n\n{}", lines_block(wrap(shrink.script_note)));
  if (shrink.script) out += lines_block(*shrink.script, "python");
  out += "## Environment\n\n" + lines_block(facts_table(report).render());
  out.pop_back();
  return out;
}

std::string markdown_text(const Report& report) {
  Results results = report.results();
  std::ranges::stable_sort(results, {}, &CaseResult::as_expected);
  const auto section = [](const CaseResult& result) -> std::string {
    if (!result.as_expected)
      return fmt::format("{}\n\n{}{}", escaped(outcome_text(result)), paragraphs(result.verdict.findings),
                         code_block(result.reproduce));
    return result.verdict.status == Status::Pass ? paragraphs(result.verdict.findings) : "";
  };
  const bool shared = std::ranges::any_of(report.cases, &CaseResult::oversubscribed);
  return fmt::format("## {}: isograd {}{}\n\n{}\n\n{}{}{}", verdict_word(report.summary.exit_status),
                     escaped(report.suite), report.shard ? ", shard " + escaped(*report.shard) : "",
                     escaped(summary_line(report.summary)),
                     (report.cases.empty() ? "" : answer_section(report.cases.front())) +
                         findings_and_table(results, section, results_grid),
                     shared ? "\\* Ranks shared cores or GPUs, so this is not the layout's speed.\n\n" : "",
                     folded("Environment", rendered(facts_table(report))));
}

std::string markdown_text(const Comparison& comparison) {
  std::vector<const ComparedCase*> cases;
  for (const ComparedCase& c : comparison.cases) cases.push_back(&c);
  std::ranges::stable_partition(cases, &ComparedCase::is_stopped);
  const auto section = [](const ComparedCase& c) {
    return paragraphs(c.findings) + (c.is_stopped() && !c.reproduce.empty() ? code_block(c.reproduce) : "");
  };
  const auto tabulate = [&](const std::vector<const ComparedCase*>& shown) { return cases_table(comparison, shown); };
  std::string more;
  for (const Table& table : {configurations_table(comparison), bandwidths_table(comparison)}) {
    if (table.rows().size() > 1 && table.rows().size() <= most_rows) more += rendered(table);
  }
  return fmt::format(
      "## {}: isograd compare\n\n{}\n\n{}{}{}{}{}", verdict_word(comparison), escaped(comparison.verdict),
      paragraphs(comparison.findings), findings_and_table(cases, section, tabulate), more,
      rendered(runs_table(comparison)),
      comparison.environment.empty() ? "The environments are the same.\n" : rendered(environment_table(comparison)));
}

}  // namespace isograd
