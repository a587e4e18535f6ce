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

Inquiry::Inquiry(std::string precision, bool has_masks, Strings accepted)
    : has_masks_(has_masks), accepted_(std::move(accepted)), nudge_as_(std::move(precision)) {
  start("running it on one, from the same parameters and from two nudges of them");
}

void Inquiry::start(const std::string& purpose) {
  wanted_ = {purpose, {"plain", "nudged-up", "nudged-down"}, nudge_as_, {}, as_split_};
}

void Inquiry::take(Verdict verdict, bool is_grown) {
  // Smaller nudges only tighten the tolerances, so a pass holds, and so does a failure whose cause reproduces the
  // numbers. A mismatch with no known cause could be rounding that the tolerances no longer cover.
  const bool has_no_cause = verdict.is_caused_by(Code::GradientMismatch) || verdict.is_caused_by(Code::ForwardMismatch);
  if (stage_ != Stage::SmallerNudges || !has_no_cause) verdict_ = std::move(verdict);
  wanted_.reset();
  has_verdict_ = true;
  if (stage_ != Stage::First) return;

  const bool is_open =
      has_no_cause || verdict_.is_caused_by(Code::NotComparable) || verdict_.is_caused_by(Code::IllConditioned);
  const bool is_meant = verdict_.is_caused_by(Code::BatchNorm) || verdict_.is_caused_by(Code::LossWeighting);
  if (is_open && std::exchange(has_masks_, false)) {
    // The masks may not have been replayed rightly, so this is no verdict yet.
    has_verdict_ = !meant_.empty();
    start(fmt::format("running it all again with dropout off, since it would be {}", verdict_.cause()->code.text()));
    if (wanted_) wanted_->without_dropout = true;
  } else if (is_meant && !contains(as_split_, verdict_.cause()->code.text())) {
    as_split_.push_back(meant_.emplace_back(verdict_).cause()->code.text());
    start(fmt::format("running it on one with the ranks' {}, to judge all else", as_split_.back()));
  } else if (verdict_.is_caused_by(Code::IllConditioned) && nudge_as_ != "fp32" && nudge_as_ != "fp64") {
    // In 16 bits the usual nudge can flip many ReLUs.
    stage_ = Stage::SmallerNudges;
    wanted_ = {"running it on one again, from smaller nudges", {"nudged-up", "nudged-down"}, "fp32", {}, as_split_};
  } else if (verdict_.is_caused_by(Code::GradientScale) && is_grown) {
    // A loss that is divided by the script's own batch size would be too large on the joined batch.
    stage_ = Stage::Diagnosis;
    has_verdict_ = false;
    wanted_ = {"running it on one rank's batch, to see how the loss is scaled", {"own-batch"}, nudge_as_, 1, as_split_};
  } else if (verdict_.is_caused_by(Code::GradientMismatch) && meant_.empty()) {
    stage_ = Stage::Diagnosis;
    wanted_ = {"running it on parts of the batch, to find the cause",
               {"last-pass", "first-pass", "first-rank", "last-rank"},
               nudge_as_,
               verdict_.cause()->step.value_or(0) + 1};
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
  const bool is_open = verdict.status != Status::Pass &&
                       (verdict.status != Status::Fail || verdict.is_caused_by(Code::GradientMismatch) ||
                        verdict.is_caused_by(Code::ForwardMismatch));
  for (const Verdict& first : meant_) {
    Finding finding = *first.cause();
    if (verdict_.is_caused_by(Code::BatchNorm) || verdict_.is_caused_by(Code::LossWeighting)) {
      if (verdict_.cause()->code == finding.code) continue;
    }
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
