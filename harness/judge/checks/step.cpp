// The checks of one step's arithmetic that every kind of subject has.

#include <cmath>

#include "harness/judge/checks/checks.hpp"
#include "harness/judge/diagnosis/diagnosis.hpp"

namespace isograd::judge {
namespace {

/// The report keeps each tensor's errors for this many steps, so that its size has a bound.
constexpr size_t most_listed_steps = 32;

void list_error(Verdict& verdict, const std::string& name, double relative_error, double used, bool judged) {
  auto entry = std::ranges::find(verdict.gradients, name, &TensorErrors::name);
  if (entry == verdict.gradients.end()) entry = verdict.gradients.insert(entry, {name});
  entry->judged = entry->judged && judged;
  if (std::isfinite(relative_error))
    verdict.metrics.gradient_error = std::max(verdict.metrics.gradient_error.value_or(0), relative_error);
  if (entry->relative_error.size() == most_listed_steps) return;
  const auto brief = [](double value) { return std::isnormal(value) ? std::stod(significant(value)) : value; };
  entry->relative_error.push_back(brief(relative_error));
  entry->tolerance_used.push_back(brief(used));
}

void note_limits(Ledger& ledger, const Gaps& gaps) {
  Names unjudged;
  for (const TensorErrors& entry : ledger.verdict.gradients) {
    if (!entry.judged) unjudged.push_back(entry.name);
  }
  Names notes;
  if (const auto count = std::ranges::count_if(gaps, [](const auto& entry) { return entry.second.sketched; });
      count > 0)
    notes.push_back(fmt::format("{} of {} were judged from sketches", count, gaps.size()));
  if (!unjudged.empty()) {
    notes.push_back(
        fmt::format("not judged, beyond being as small as rounding, since the tolerance is over half their size: {}",
                    some_of(unjudged)));
  }
  ledger.note("gradients", join(notes, "; "));
}

void list_errors(const Evidence& evidence, const Gaps& gaps, const GradientTolerances& tolerances, Ledger& ledger) {
  for (const std::string& name : evidence.names) {
    const GradientTolerances::Entry& tolerance = tolerances.tensors.at(name);
    const double size = tolerances.is_zero(tolerance) ? tolerances.norm : tolerance.norm;
    list_error(ledger.verdict, name, share(gaps.at(name).subject.l2(), size), tolerance.used_by(gaps.at(name)).likely,
               tolerance.judged());
  }
  note_limits(ledger, gaps);
}

/// The sketched tensors that might be past their tolerance, or all of them if the scale might be.
Names in_doubt(const Evidence& evidence, const Gaps& gaps, const GradientTolerances& tolerances) {
  const bool scale = tolerances.scale_used_by(gaps).most > 1;
  Names names;
  std::ranges::copy_if(evidence.names, std::back_inserter(names), [&](const std::string& name) {
    return gaps.at(name).sketched && (scale || tolerances.tensors.at(name).used_by(gaps.at(name)).most > 1);
  });
  return names;
}

}  // namespace

bool reject_damaged(const trace::Damaged& error, std::optional<int> step, Ledger& ledger) {
  return ledger.reject("coverage", finding_of({Code::IncompleteTrace, step}, "{}{}.",
                                              step ? fmt::format("at step {}, ", *step) : "", error.what()));
}

bool check_gradients(StepReference& reference, const Gaps& gaps, GradientTolerances tolerances, Ledger& ledger) {
  const Evidence& evidence = reference.evidence();
  const ToleranceUse used = tolerances.used_by(gaps);
  // Where one token amplifies rounding, the error is nearly one random number, and one baseline's can be small by luck.
  // So before a narrow miss counts, one device's error is drawn a few more times.
  const auto redrawn = used.least > 1 && used.least <= k ? reference.redrawn(tolerances) : std::nullopt;
  const bool excused = redrawn && redrawn->used_by(gaps).least <= 1;
  if (const Names open = used.is_open() || excused ? in_doubt(evidence, gaps, tolerances) : Names{}; !open.empty()) {
    // The later checks go on, so that one more run can settle all steps.
    list_errors(evidence, gaps, tolerances, ledger);
    return ledger.doubt(open, evidence.step);
  }
  if (excused && reference.rounding().is_coarse) {
    list_errors(evidence, gaps, tolerances, ledger);
    return ledger.abstain(within_luck("the gradients use", used.likely, evidence.step));
  }
  if (excused) tolerances = *redrawn;

  // Apart, since a difference is no failure if the runs turn out not to be comparable.
  Ledger trial = ledger;
  list_errors(evidence, gaps, tolerances, trial);
  Names failing;
  std::ranges::copy_if(evidence.names, std::back_inserter(failing), [&](const std::string& name) {
    return !trial.score("gradients", tolerances.tensors.at(name).used_by(gaps.at(name)).likely, evidence.step, name);
  });
  if (failing.empty() &&
      trial.score("gradients", tolerances.scale_used_by(gaps).likely, evidence.step, "(scale of the whole model)")) {
    ledger = std::move(trial);
    return reference.check_agreement(tolerances, ledger);
  }
  const Finding finding = reference.refine(explain_gradients(reference, gaps, tolerances, failing));
  if (finding.code == Code::NotComparable) return ledger.abstain(finding);
  ledger = std::move(trial);
  return ledger.reject("gradients", finding);
}

bool check_clipping(const StepReference& reference, const Gaps& gaps, Ledger& ledger) {
  const Evidence& evidence = reference.evidence();
  const std::optional<ClipRule> rule = reference.clip_rule(gaps, ledger);
  if (!rule) return true;
  const double norm = rule->norm.value_or(subject_norm(gaps));
  std::map<int, double> wrong;
  for (const trace::Manifest& manifest : evidence.pieces.manifests()) {
    if (!manifest.clipping || !rule->norm) continue;
    const double used = share(std::abs(manifest.clipping->norm - norm), rule->tolerance * norm);
    if (!ledger.score("grad_norm", used, evidence.step)) wrong[manifest.rank] = manifest.clipping->norm;
  }
  wrong.merge(reference.misclipped(norm, rule->tolerance, ledger));
  return wrong.empty() || ledger.reject("grad_norm", explain_norm(evidence, gaps, norm, wrong));
}

bool check_update(StepReference& reference, const Gaps& gaps, Ledger& ledger) {
  const Evidence& evidence = reference.evidence();
  const double norm = subject_norm(gaps);
  Names failing;
  std::set<int> ranks;
  for (const std::string& name : evidence.parameters) {
    UpdateError error = reference.update_error(name, norm);
    if (!error.is_judged || ledger.score("update", error.used, evidence.step, name)) continue;
    failing.push_back(name);
    ranks.merge(error.ranks);
  }
  if (failing.empty()) return true;
  const auto [expected, cause] = reference.explain_update(failing, norm);
  const std::string message = fmt::format("{} of {} parameters ({}) are not what {} at step {}, on {}. {}",
                                          failing.size(), evidence.parameters.size(), printable(some_of(failing)),
                                          expected, evidence.step, numbered("rank", listed(ranks)), cause);
  return ledger.reject("update", {Code::UpdateMismatch, message, listed(ranks), failing, evidence.step});
}

}  // namespace isograd::judge
