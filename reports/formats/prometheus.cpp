#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

std::string metric_label(const std::string& name, const std::string& value) {
  return fmt::format("{}=\"{}\"", name, join(split(join(split(printable(value), '\\'), "\\\\"), '"'), "\\\""));
}

}  // namespace

std::string prometheus_text(const CaseResult& result) {
  std::string text;
  std::string latest;
  const auto add = [&](const std::string& name, const char* help, std::optional<double> value,
                       const std::string& more = "") {
    if (!value) return;
    if (std::exchange(latest, name) != name)
      text += fmt::format("# HELP isograd_{0} {1}\n# TYPE isograd_{0} gauge\n", name, help);
    text += fmt::format("isograd_{}{{{}{}{}}} {}\n", name, metric_label("case", result.id), more.empty() ? "" : ",",
                        more, *value);
  };
  const AuditResult audit = result.audit.value_or(AuditResult{});
  const Verdict& verdict = result.verdict;
  add("running", "1 while the job runs.", audit.job_status ? 0 : 1);
  add("failed", "1 if a check has failed.", verdict.status == Status::Fail ? 1 : 0);
  add("steps", "Optimizer steps so far.", audit.steps);
  add("checked_steps", "Those that were checked.", audit.checked_steps);
  const auto timed = std::ranges::find_if(audit.timeline.rbegin(), audit.timeline.rend(),
                                          [](const AuditPoint& point) { return point.step_seconds.has_value(); });
  if (timed != audit.timeline.rend()) add("step_seconds", "The time of a recent step.", timed->step_seconds);
  add("samples_per_second", "Over the median step.", verdict.metrics.tokens_per_second);
  add("overhead_ratio", "The hooks' share of the time.", audit.overhead);
  for (const Check& check : verdict.checks)
    add("tolerance_used_ratio", "A check's worst share of its tolerance.", check.tolerance_used,
        metric_label("check", check.name));
  std::set<std::string> findings;
  for (const Finding& finding : verdict.findings)
    findings.insert(metric_label("code", finding.code.text()) + ',' +
                    metric_label("warning", finding.warning ? "true" : "false"));
  for (const std::string& labels : findings) add("finding", "1 for each kind that has been found.", 1, labels);
  const auto of = [](const RankResult& rank) { return metric_label("rank", fmt::to_string(rank.rank)); };
  for (const RankResult& rank : verdict.ranks)
    add("memory_bytes", "What a rank holds between steps.", rank.resting_memory_bytes, of(rank));
  for (const RankResult& rank : verdict.ranks)
    add("wait_ratio", "The share of its time that a rank waits for others.", rank.wait_share, of(rank));
  for (size_t i = 0; i < audit.data_wait_shares.size(); ++i)
    add("data_wait_ratio", "The share that it waits for its loader.", audit.data_wait_shares[i],
        of(verdict.ranks.at(i)));
  return text;
}

}  // namespace isograd
