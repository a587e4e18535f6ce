#include "harness/workflow/audit_run.hpp"

#include "harness/launch/orphans.hpp"
#include "harness/support/secrets.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {

AuditRun::AuditRun(Driver& driver, const AuditArguments& arguments, const AuditFolder& folder, CaseResult described)
    : driver_(driver),
      arguments_(arguments),
      folder_(folder),
      result_(std::move(described)),
      earlier_(std::exchange(result_.verdict.findings, {})),
      judged_(result_),
      judge_(driver.machine.programs.judge, folder),
      job_(arguments.command,
           {{"PYTHONPATH", driver.machine.programs.python.attaching_path()}, {audit_variable, folder.path}}) {
  for (const Finding& finding : earlier_) said_.insert(finding.message);
}

int AuditRun::run() {
  Throttle refreshing(5);
  for (bool is_first = true; !job_.ends_within(0.5); is_first = false) {
    const bool has_news = attempt([&] { look(); }) && announce();
    if (has_news || is_first || refreshing.is_due()) attempt([&] { publish(); });
    if (!arguments_.stop_on_finding || (result_.verdict.status != Status::Fail && !hang_)) continue;
    std::cerr << "isograd: ending the job, as --stop-on-finding asks\n";
    is_stopped_ = true;
    job_.stop();
    end_orphans();
  }
  status_ = job_.exit_status();
  attempt([&] { take(judge_.finish()); });
  conclude();
  attempt([&] { publish(); });
  return is_stopped_ ? 0 : job_.exit_status();
}

bool AuditRun::attempt(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const std::exception& error) {
    if (said_.insert("trouble").second)
      std::cerr << "isograd: " << ReportFile::reason_for(error) << "; the job goes on\n";
    return false;
  }
}

void AuditRun::take(std::optional<CaseResult> news) {
  if (!news) return;
  const AuditResult audit = news->audit.value_or(AuditResult{});
  if (audit.steps != audit_.steps || audit.launches != audit_.launches) moved_at_ = seconds_now();
  audit_ = audit;
  judged_ = std::move(*news);
}

void AuditRun::look() {
  take(judge_.news());
  if (audit_.steps > 0) gpus_.sample();
  if (seconds_now() - moved_at_ < arguments_.timeout) {
    if (hang_) hang_->warning = true;
  } else if ((!hang_ || hang_->warning) && audit_.launches > 0 && !judge_.trouble()) {
    if (auto hang = find_standstill(still_ranks(folder_, judged_), judged_, arguments_.timeout))
      hang_ = std::move(hang);
  }
  conclude();
}

std::vector<Finding> AuditRun::troubles() {
  std::vector<Finding> found;
  if (hang_) found.emplace_back(*hang_).warning |= status_ == 0;
  if (status_ > 0 && !is_stopped_) {
    const RankStates ranks = still_ranks(folder_, judged_);
    const Finding ending = finding_of({Code::Crash}, "the job {} after {}.", describe_ending(job_.wait_status()),
                                      count_of(audit_.steps, "step"));
    found.push_back(find_mismatch(ranks).value_or(find_crash(ranks).value_or(ending)));
  }
  if (const std::optional<std::string> how = judge_.trouble())
    found.push_back(finding_of({Code::JudgeFailed, audit_.steps},
                               "the judge {}, so nothing is checked from step {} on.", *how, audit_.steps));
  if (!status_) return found;
  if (has_no_room(folder_.path) || driver_.report().stopped())
    found.push_back(finding_of({Code::NotChecked},
                               "the disk has been full, so steps may be missing. The records reach step {}.",
                               audit_.steps));
  if (!audit_.has_checked && found.empty()) {
    found.push_back(finding_of({Code::NoStep}, "nothing was checked, since {}",
                               audit_.launches > 0
                                   ? "the job made no optimizer step that isograd could follow."
                                   : "no process of the job trained with PyTorch under isograd's hooks. They must keep "
                                     "PYTHONPATH and ISOGRAD_AUDIT, and see the output folder."));
  }
  if (audit_.is_partial) {
    found
        .emplace_back(finding_of({Code::NotChecked},
                                 "only {} of {} wrote to this folder. `isograd report` merges the folders of all "
                                 "hosts, and checks across them.",
                                 judged_.verdict.ranks.size(), count_of(judged_.world_size, "rank")))
        .warning = true;
  }
  return found;
}

void AuditRun::conclude() {
  Verdict verdict = judged_.verdict;
  if (verdict.checks.empty()) verdict.status = Status::Pass;
  // The job's own failure says why its records stop.
  if (status_ > 0)
    std::erase_if(verdict.findings, [](const Finding& f) { return f.code == Code::NotChecked && f.warning; });
  for (const std::vector<Finding>& findings : {earlier_, troubles()}) {
    for (const Finding& finding : findings) verdict.add(finding);
  }
  gpus_.add_to(verdict);
  for (RankResult& rank : verdict.ranks)
    rank.explain_gaps("an audit does not measure it, or the rank made too few steps");
  verdict.metrics.explain_gaps("an audit does not measure it, or the job made too few steps");
  std::tie(result_.layout, result_.precision, result_.device, result_.backend, result_.world_size) =
      std::tie(judged_.layout, judged_.precision, judged_.device, judged_.backend, judged_.world_size);
  audit_.job_status = status_;
  audit_.judge_seconds = judge_.cpu_seconds() + cpu_seconds_now();
  result_.audit = audit_;
  result_.seconds = seconds_now() - started_;
  result_.conclude(std::move(verdict));
}

bool AuditRun::announce() {
  bool has_any = false;
  for (Finding finding : result_.verdict.findings) {
    if (!said_.insert(finding.message).second) continue;
    has_any = true;
    finding.details = Secrets::own().hide(finding.details);
    std::cerr << "\nisograd audit:\n" + finding_text(finding) + '\n';
  }
  return has_any;
}

void AuditRun::publish() {
  CaseResult result = result_;
  // If isograd is killed, what it leaves must not be a pass.
  if (!status_ && result.verdict.status == Status::Pass) {
    Verdict verdict = result.verdict;
    verdict.overrule({Code::NotChecked, "the job had not ended when this was written."});
    result.conclude(std::move(verdict));
  }
  driver_.report().set_backend(result.backend);
  const CaseResult& published = driver_.publish(0, std::move(result));
  if (!arguments_.prometheus.empty()) write_atomically(arguments_.prometheus, prometheus_text(published));
  driver_.write_formats();
}

}  // namespace isograd
