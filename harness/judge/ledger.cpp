#include "harness/judge/ledger.hpp"

#include <algorithm>
#include <cmath>

#include "harness/support/error.hpp"
#include "harness/support/text.hpp"

namespace isograd::judge {

Ledger::Ledger(const Strings& own) {
  for (const char* name : {"coverage", "init", "baseline", "loss", "replicas", "gradients", "grad_norm", "update",
                           "curve", "participation", "balance", "memory", "traffic"}) {
    verdict.checks.push_back({name});
  }
  for (const std::string& name : own) verdict.checks.insert(verdict.checks.begin() + 1, {name});
}

Ledger Ledger::of(const Strings& checks) {
  Ledger ledger;
  ledger.verdict.checks.clear();
  for (const std::string& name : checks) ledger.verdict.checks.push_back({name});
  return ledger;
}

Check& Ledger::find(const std::string& check) {
  const auto found = std::ranges::find(verdict.checks, check, &Check::name);
  if (found == verdict.checks.end()) fail("there is no check named {}", check);
  return *found;
}

bool Ledger::score(const std::string& check, double used, std::optional<int> step, std::optional<std::string> tensor) {
  if (std::isnan(used)) used = INFINITY;
  Check& entry = find(check);
  if (!entry.tolerance_used || used > *entry.tolerance_used) {
    entry.tolerance_used = used;
    entry.step = used > 0 ? step : std::nullopt;
    entry.tensor = used > 0 ? std::move(tensor) : std::nullopt;
  }
  entry.status = std::max(entry.status, used <= 1 ? CheckStatus::Pass : CheckStatus::Fail);
  return used <= 1;
}

bool Ledger::reject(const std::string& check, Finding finding) {
  Check& entry = find(check);
  if (entry.status != CheckStatus::Fail) {
    score(check, INFINITY, finding.step,
          finding.tensors.empty() ? std::nullopt : std::optional(finding.tensors.front()));
  }
  if (finding.warning) entry.status = CheckStatus::Warn;
  verdict.findings.push_back(std::move(finding));
  return false;
}

bool Ledger::abstain(Finding finding) {
  abstained_ = true;
  verdict.findings.push_back(std::move(finding));
  return false;
}

bool Ledger::withhold(const Finding& finding) {
  if (!withheld_) withheld_ = finding;
  return true;
}

bool Ledger::doubt(const Strings& tensors, int step) {
  if (!doubt_.step) doubt_.step = step;
  for (const std::string& name : tensors) {
    if (!contains(doubt_.tensors, name)) doubt_.tensors.push_back(name);
  }
  return true;
}

void Ledger::close_doubt() {
  if (!doubt_.step) return;
  doubt_.message = fmt::format(
      "the sketches of {} ({}) are too near their tolerance to decide, first at step {}. Train again, and write those "
      "whole.",
      count_of(std::ssize(doubt_.tensors), "gradient"), some_of(doubt_.tensors), *doubt_.step);
  if (Check& check = find("gradients"); check.status != CheckStatus::Fail)
    check = {.name = check.name, .note = "its sketches cannot decide"};
  doubt_.warning = failed();
  abstained_ = abstained_ || !failed();
  verdict.findings.push_back(doubt_);
}

Finding within_luck(const std::string& what, double used, int step) {
  return finding_of({Code::IllConditioned, step},
                    "{} {} times the tolerance at step {}, but one device's own rounding error varies by as much here, "
                    "so a bug could not be told from it. Use a finer precision, a wider model or a larger batch.",
                    what, significant(used, 2), step);
}

Verdict Ledger::close() {
  close_doubt();
  if (withheld_ && !failed()) abstain(*withheld_);
  bool any_failed = false;
  for (Check& check : verdict.checks) {
    any_failed = any_failed || check.status == CheckStatus::Fail;
    if (check.status == CheckStatus::NotRun && check.note.empty()) {
      if (!failed()) fail("the check {} neither ran nor said why not", check.name);
      check.note = abstained_ ? "the workload cannot be judged" : "an earlier check failed";
    }
    if (check.tolerance_used && std::isinf(*check.tolerance_used)) {
      check.tolerance_used.reset();
      check.note = "no finite share: the check is exact, or a value is not finite";
    }
  }
  if ((any_failed || abstained_) != failed()) fail("the judge's checks and findings disagree");
  std::ranges::stable_partition(verdict.findings, [](const Finding& finding) { return !finding.warning; });
  verdict.status = abstained_ ? Status::Unsupported : Status::Pass;
  if (any_failed) verdict.status = Status::Fail;
  return std::move(verdict);
}

}  // namespace isograd::judge
