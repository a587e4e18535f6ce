#include "reports/model/result.hpp"

#include <algorithm>

namespace isograd {
namespace {

void explain_nulls(const Json& figures, const std::string& reason, Unmeasured& unmeasured) {
  for (const auto& item : figures.items()) {
    if (item.value().is_null()) unmeasured.try_emplace(item.key(), reason);
  }
}

}  // namespace

std::string status_name(Status status) { return Json(status).get<std::string>(); }

void Metrics::explain_gaps(const std::string& reason) { explain_nulls(encode(*this), reason, unmeasured); }

void RankResult::explain_gaps(const std::string& reason) {
  explain_nulls(encode(*this), reason, unmeasured);
  unmeasured.erase("device_uuid");
}

Verdict Verdict::without_evidence(Finding finding) {
  Verdict verdict;
  verdict.overrule(std::move(finding));
  verdict.metrics.explain_gaps("the case did not run to its end");
  return verdict;
}

void Verdict::overrule(Finding finding) {
  status = finding.code.severity() == Severity::Error ? Status::Error : Status::Fail;
  if (finding.code.severity() == Severity::Unsupported) status = Status::Unsupported;
  findings.insert(findings.begin(), std::move(finding));
}

void Verdict::add(Finding finding) {
  const bool is_graver =
      status == Status::Pass || (status != Status::Fail && finding.code.severity() == Severity::Fail);
  is_graver && !finding.warning ? overrule(std::move(finding)) : findings.push_back(std::move(finding));
}

const Finding* Verdict::find(const FindingCode& code) const {
  const auto found = std::ranges::find(findings, code, &Finding::code);
  return found == findings.end() ? nullptr : &*found;
}

const Finding* Verdict::cause() const {
  const auto found = std::ranges::find(findings, false, &Finding::warning);
  return found == findings.end() ? nullptr : &*found;
}

void CaseResult::conclude(Verdict reached) {
  verdict = std::move(reached);
  const Finding* cause = verdict.cause();
  const bool right_cause =
      expected_findings.empty() || (cause != nullptr && contains(expected_findings, cause->code.text()));
  // A case that is declared unsupported has its own reason in mind, and not that Python is broken.
  const bool is_accident = expected_findings.empty() && verdict.is_caused_by(Code::NoPython);
  as_expected = verdict.status == expected && right_cause && !is_accident;
}

std::string outcome_text(const CaseResult& result) {
  std::string status = status_name(result.verdict.status);
  if (result.as_expected) return result.expected == Status::Pass ? status : status + " (expected)";
  for (char& c : status) c = static_cast<char>(std::toupper(c));
  return result.expected == Status::Pass ? status : status + " (unexpected)";
}

Summary Summary::of(const std::vector<const CaseResult*>& cases, int selected) {
  Summary summary;
  summary.selected = selected;
  summary.finished = static_cast<int>(cases.size());
  bool failed = false;
  for (const CaseResult* result : cases) {
    const Status status = result->verdict.status;
    summary.pass += static_cast<int>(status == Status::Pass);
    summary.fail += static_cast<int>(status == Status::Fail);
    summary.error += static_cast<int>(status == Status::Error);
    summary.unsupported += static_cast<int>(status == Status::Unsupported);
    if (result->as_expected) continue;
    ++summary.unexpected;
    failed = failed || status == Status::Pass || status == Status::Fail;
  }
  if (failed) {
    summary.exit_status = ExitStatus::Failed;
  } else if (summary.unexpected == 0 && summary.finished == selected && selected > 0) {
    summary.exit_status = ExitStatus::AsExpected;
  }
  return summary;
}

void Summary::stop(std::string why) {
  stopped = std::move(why);
  if (exit_status == ExitStatus::AsExpected) exit_status = ExitStatus::NoVerdict;
}

}  // namespace isograd
