#include "harness/judge/inquiry.hpp"

namespace isograd::judge {

std::optional<Case> second_run(const Case& c, const Verdict& verdict, bool is_first) {
  const Finding* doubt = verdict.find(Code::SketchUndecided);
  if (doubt == nullptr) return std::nullopt;
  Strings whole = c.whole;
  append(whole, doubt->tensors);
  Json config = c.config;
  // A subject that does not repeat itself could raise new doubts for ever.
  config["whole"] = is_first ? Json(whole) : Json("*");
  return resolve_case(config);
}

namespace {

/// Later runs can imitate it.
bool is_meant(const Verdict& verdict) {
  return verdict.is_caused_by(Code::BatchNorm) || verdict.is_caused_by(Code::LossWeighting) ||
         verdict.is_caused_by(Code::CoupledSamples);
}

bool has_no_cause(const Verdict& verdict) {
  return verdict.is_caused_by(Code::GradientMismatch) || verdict.is_caused_by(Code::ForwardMismatch);
}

}  // namespace

Inquiry::Inquiry(std::string precision, Strings accepted)
    : accepted_(std::move(accepted)), nudge_as_(std::move(precision)) {
  start("running the reference, from the same parameters and from two nudges of them");
}

void Inquiry::start(const std::string& purpose) {
  stage_ = Stage::First;
  wanted_ = {purpose, {"plain", "nudged-up", "nudged-down"}, nudge_as_, {}, as_split_};
}

bool Inquiry::start_without(const Seen& seen) {
  const bool is_unstable = verdict_.is_caused_by(Code::IllConditioned);
  if (!has_no_cause(verdict_) && !is_unstable && !verdict_.is_caused_by(Code::NotComparable)) return false;
  if (seen.has_masks && !contains(without_, "dropout")) {
    // The masks may not have been replayed rightly, so this is no verdict yet.
    has_verdict_ = !meant_.empty();
    without_.emplace_back("dropout");
  } else if (seen.compression && !contains(without_, "compression") &&
             ((is_unstable && !can_nudge_less()) ||
              // A loss that couples samples is ruled out first, or a sound hook would be named beside it.
              (verdict_.is_caused_by(Code::GradientMismatch) &&
               (stage_ == Stage::Diagnosis || !may_be_coupled(seen))))) {
    without_.emplace_back("compression");
    meant_.push_back(verdict_);
    meant_.back().findings = {
        finding_of({Code::CompressedGradients, verdict_.cause()->step},
                   "with the communication hook {}, the gradients are not one process's at step {}. If it is meant to "
                   "compress them, add --accept compressed-gradients.",
                   quote(*seen.compression), verdict_.cause()->step.value_or(0))};
  } else {
    return false;
  }
  start(fmt::format("running it all again with {} off, since it would be {}", without_.back(),
                    verdict_.cause()->code.text()));
  if (wanted_) wanted_->without = without_.back();
  return true;
}

void Inquiry::diagnose(const Seen& seen) {
  Strings names;
  if (verdict_.is_caused_by(Code::GradientMismatch) && meant_.empty())
    names = {"last-pass", "first-pass", "first-rank", "last-rank"};
  if (may_be_coupled(seen)) names.emplace_back("by-rank");
  if (names.empty()) return;
  stage_ = Stage::Diagnosis;
  wanted_ = {"running it on parts of the batch, to find the cause", names, nudge_as_, verdict_.cause()->step,
             as_split_};
}

void Inquiry::take(Verdict verdict, const Seen& seen) {
  // Smaller nudges only tighten the tolerances, so a pass holds, and so does a failure whose cause reproduces the
  // numbers. A mismatch with no known cause could be rounding that the tolerances no longer cover.
  if (stage_ != Stage::SmallerNudges || !has_no_cause(verdict)) verdict_ = std::move(verdict);
  wanted_.reset();
  has_verdict_ = true;
  if (is_meant(verdict_) && !contains(as_split_, verdict_.cause()->code.text())) {
    as_split_.push_back(meant_.emplace_back(verdict_).cause()->code.text());
    start(fmt::format("running the reference with the ranks' {}, to judge all else", as_split_.back()));
  } else if (stage_ == Stage::Diagnosis && has_no_cause(verdict_)) {
    start_without(seen);
  } else if (stage_ != Stage::First || start_without(seen)) {
    return;
  } else if (verdict_.is_caused_by(Code::IllConditioned) && can_nudge_less()) {
    // In 16 bits the usual nudge can flip many ReLUs.
    stage_ = Stage::SmallerNudges;
    wanted_ = {"running the reference again, from smaller nudges", {"nudged-up", "nudged-down"}, "fp32", {}, as_split_};
  } else if (verdict_.is_caused_by(Code::GradientScale) && seen.is_grown) {
    // A loss that is divided by the script's own batch size would be too large on the joined batch.
    stage_ = Stage::Diagnosis;
    has_verdict_ = false;
    wanted_ = {"running it on one rank's batch, to see how the loss is scaled", {"own-batch"}, nudge_as_, 0, as_split_};
  } else if (has_no_cause(verdict_)) {
    diagnose(seen);
  }
}

bool Inquiry::do_without(const std::string& why) {
  wanted_.reset();
  verdict_.findings.push_back({Code::DiagnosisCutShort, why});
  return has_verdict_;
}

Verdict Inquiry::verdict() const {
  Verdict verdict = verdict_;
  // A difference that no cause fits, or none to be judged by, may only mean that the imitation fell short.
  const bool is_open = verdict.status != Status::Pass && (verdict.status != Status::Fail || has_no_cause(verdict));
  for (const Verdict& first : meant_) {
    Finding finding = *first.cause();
    if (is_meant(verdict_) && verdict_.cause()->code == finding.code) continue;
    // What is still there with the hook off is not of its making.
    if (is_open && finding.code == Code::CompressedGradients) continue;
    if (first.metrics.gradient_error)
      finding.message +=
          fmt::format(" It moves a gradient by up to {} of its norm.", significant(*first.metrics.gradient_error, 2));
    if (verdict_.status == Status::Pass) finding.message += " All else is right.";
    finding.warning = contains(accepted_, finding.code.text());
    if (finding.warning || (verdict.status == Status::Fail && !is_open)) {
      verdict.findings.push_back(finding);
      continue;
    }
    if (is_open && verdict.cause() != nullptr) verdict.findings.front().warning = true;
    verdict.overrule(finding);
    const auto gradients = [](auto& checks) { return std::ranges::find(checks, "gradients", &Check::name); };
    if (gradients(verdict.checks) != verdict.checks.end()) *gradients(verdict.checks) = *gradients(first.checks);
  }
  std::ranges::stable_partition(verdict.findings, [](const Finding& finding) { return !finding.warning; });
  return verdict;
}

}  // namespace isograd::judge
