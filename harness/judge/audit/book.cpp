#include "harness/judge/audit/book.hpp"

#include <cmath>

namespace isograd::judge::audit {

Book::Book(Strings accepted)
    : accepted_(std::move(accepted)),
      ledger_(
          Ledger::of({"finite", "replicas", "reduction", "clipping", "update", "data", "resume", "devices", "cost"})) {}

bool Book::score(const std::string& check, double used, int step, const std::string& tensor) {
  shares_[check] = std::max(shares_[check], std::isnan(used) ? INFINITY : used);
  return used <= 1 && ledger_.score(check, used, step, tensor.empty() ? std::nullopt : std::optional(tensor));
}

bool Book::report(const std::string& check, Finding finding) {
  finding.warning = finding.warning || contains(accepted_, finding.code.text());
  const bool goes_on = finding.warning;
  if (!goes_on) shares_[check] = std::max(shares_[check], 1.0);
  std::vector<Finding>& all = ledger_.verdict.findings;
  const auto is_as_grave = [&](const Finding& known) { return known.code == finding.code && known.warning <= goes_on; };
  if (std::ranges::any_of(all, is_as_grave)) return goes_on;
  finding.message = context + finding.message;
  Check& entry = *std::ranges::find(ledger_.verdict.checks, check, &Check::name);
  if (goes_on) {
    entry.status = std::max(entry.status, CheckStatus::Warn);
    entry.tolerance_used = entry.tolerance_used.value_or(0);
    all.push_back(std::move(finding));
  } else {
    ledger_.reject(check, std::move(finding));
  }
  return goes_on;
}

bool Book::persists(const std::string& what, bool is_seen) {
  if (!is_seen) seen_.erase(what);
  return is_seen && !seen_.insert(what).second;
}

void Book::explain(const std::string& check, const std::string& why) { reasons_[check] = why; }

void Book::add(Finding finding) {
  const auto is_same = [&](const Finding& known) {
    return known.code == finding.code && known.warning == finding.warning;
  };
  finding.message = context + finding.message;
  if (std::ranges::none_of(own_, is_same)) own_.push_back(std::move(finding));
}

bool Book::has(Code code) const {
  return std::ranges::any_of(ledger_.verdict.findings,
                             [&](const Finding& known) { return known.code == code && !known.warning; });
}

bool Book::has_checked_numbers() const { return ledger_.verdict.checks.front().status != CheckStatus::NotRun; }

Verdict Book::verdict() const {
  Ledger ledger = ledger_;
  for (Check& check : ledger.verdict.checks) {
    const bool has_run = check.status != CheckStatus::NotRun;
    const auto& notes = has_run ? remarks_ : reasons_;
    if (notes.contains(check.name)) check.note = notes.at(check.name);
    if (!has_run && check.note.empty())
      check.note = has_checked_numbers() ? "an earlier check failed" : "no optimizer step was checked";
  }
  Verdict verdict = ledger.close();
  for (const Finding& finding : own_) verdict.add(finding);
  return verdict;
}

}  // namespace isograd::judge::audit
