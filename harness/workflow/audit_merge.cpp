// One report from the audits of a job's hosts.

#include "harness/support/error.hpp"
#include "harness/workflow/audit_run.hpp"
#include "reports/model/saved.hpp"
#include "reports/model/shards.hpp"

namespace isograd {
namespace {

AuditResult audit_of(const Report& report) { return report.cases.front().audit.value_or(AuditResult{}); }

/// Of the checks across hosts, on the steps that all have kept.
CaseResult judge_together(const std::vector<Report>& hosts) {
  Strings command = {Programs::locate("").judge, "--merge",
                     join(hosts.front().cases.front().config.value("accept", Strings{}), ",")};
  for (const Report& host : hosts) {
    const fs::path state = host.files.front().parent_path() / audit_state_file;
    if (!fs::exists(state)) refuse("{} is missing; copy each host's whole folder", quote(state.string()));
    command.push_back(state);
  }
  const Output answer = run_briefly(command);
  if (answer.status != 0) refuse("the hosts' records cannot be read: {}", printable(trim(answer.errors)));
  return decode<CaseResult>(parse_json(answer.text));
}

void include(Verdict& whole, const Verdict& part) {
  for (const Finding& finding : part.findings) {
    const Finding* known = whole.find(finding.code);
    const bool is_of_hosts = finding.code == Code::NotChecked && finding.warning && finding.ranks.empty();
    if (!is_of_hosts && (known == nullptr || (known->warning && !finding.warning))) whole.add(finding);
  }
  for (const Check& check : part.checks) {
    const auto own = std::ranges::find(whole.checks, check.name, &Check::name);
    if (own != whole.checks.end() &&
        std::tie(check.status, check.tolerance_used) > std::tie(own->status, own->tolerance_used))
      *own = check;
  }
}

/// Empty if the paths have anything but audits of some ranks.
std::vector<Report> partial_audits(const Strings& paths) {
  std::vector<Report> hosts;
  for (const std::string& path : paths) {
    for (const SavedFile& file : saved_files(path, /*beside_reports=*/false)) {
      const std::optional<Json> json = file.path.filename() == "report.json" ? file.read() : std::nullopt;
      if (!json || json->value("suite", Json()) != "audit") return {};
      const Report& host = hosts.emplace_back(decode_report(*json, file.path));
      if (host.cases.size() != 1 || !audit_of(host).is_partial) return {};
    }
  }
  return hosts;
}

}  // namespace

std::optional<Report> merge_audits(const Strings& paths) {
  const std::vector<Report> hosts = partial_audits(paths);
  if (hosts.size() < 2) return std::nullopt;
  const CaseResult together = judge_together(hosts);
  CaseResult result = hosts.front().cases.front();
  AuditResult audit = audit_of(hosts.front());
  Verdict verdict = together.verdict;
  // Its steps are only some, and have no end.
  std::erase_if(verdict.findings, [](const Finding& finding) { return finding.code == Code::NotChecked; });
  std::map<int, std::pair<RankResult, std::optional<double>>> ranks;
  std::vector<const RunHead*> heads;
  for (const Report& host : hosts) {
    const CaseResult& own = host.cases.front();
    if (own.id != result.id || own.world_size != result.world_size)
      refuse("{} and {} are audits of different jobs", quote(hosts.front().source), quote(host.source));
    heads.push_back(&host);
    include(verdict, own.verdict);
    for (size_t i = 0; i < own.verdict.ranks.size(); ++i) {
      if (!ranks.try_emplace(own.verdict.ranks[i].rank, own.verdict.ranks[i], audit_of(host).data_wait_shares.at(i))
               .second)
        refuse("{} has rank {} too; give each host's folder once", quote(host.source), own.verdict.ranks[i].rank);
    }
    result.verdict.metrics.peak_memory_bytes =
        std::max(result.verdict.metrics.peak_memory_bytes, own.verdict.metrics.peak_memory_bytes);
    audit.overhead = std::max(audit.overhead, audit_of(host).overhead);
    audit.job_status = std::max(audit.job_status, audit_of(host).job_status);
  }
  verdict.ranks.clear();
  audit.data_wait_shares.clear();
  for (const auto& [rank, figures] : ranks) {
    verdict.ranks.push_back(figures.first);
    audit.data_wait_shares.push_back(figures.second);
  }
  Metrics& metrics = verdict.metrics = result.verdict.metrics;
  if (together.verdict.metrics.samples_per_step && metrics.step_seconds) {
    metrics.samples_per_step = together.verdict.metrics.samples_per_step;
    metrics.tokens_per_second = *metrics.samples_per_step / metrics.step_seconds->median;
    std::erase_if(metrics.unmeasured, [](const auto& entry) {
      return entry.first == "samples_per_step" || entry.first == "tokens_per_second";
    });
  }
  const AuditResult across = together.audit.value_or(AuditResult{});
  audit.is_partial = std::ssize(ranks) < result.world_size;
  audit.reduction_factor = across.reduction_factor;
  Finding extent =
      finding_of({Code::NotChecked}, "the hosts had no folder in common, so only {} were checked across them.",
                 count_of(across.checked_steps, "step"));
  if (audit.is_partial)
    extent.message =
        fmt::format("these folders have only {} of {}.", ranks.size(), count_of(result.world_size, "rank"));
  extent.warning = !audit.is_partial;
  verdict.add(extent);
  result.layout = together.layout;
  result.audit = audit;
  result.conclude(std::move(verdict));
  Report report{merge_heads(heads), {result}};
  report.summary = Summary::of(report.results(), 1);
  report.summary.seconds = result.seconds;
  return report;
}

}  // namespace isograd
