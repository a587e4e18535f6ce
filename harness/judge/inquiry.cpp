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

Inquiry::Inquiry(const std::string& precision)
    : wanted_({"running it on one, from the same parameters and from two nudges of them",
               {"plain", "nudged-up", "nudged-down"},
               precision}),
      nudge_as_(precision) {}

void Inquiry::take(Verdict verdict) {
  // Smaller nudges only tighten the tolerances, so a pass holds, and so does a failure whose cause reproduces the
  // numbers. A mismatch with no known cause could be rounding that the tolerances no longer cover.
  const bool has_no_cause = verdict.is_caused_by(Code::GradientMismatch) || verdict.is_caused_by(Code::ForwardMismatch);
  if (stage_ != Stage::SmallerNudges || !has_no_cause) verdict_ = std::move(verdict);
  wanted_.reset();
  if (stage_ != Stage::First) return;

  if (verdict_.is_caused_by(Code::IllConditioned) && nudge_as_ != "fp32" && nudge_as_ != "fp64") {
    // In 16 bits the usual nudge can flip many ReLUs.
    stage_ = Stage::SmallerNudges;
    wanted_ = {"running it on one again, from smaller nudges", {"nudged-up", "nudged-down"}, "fp32"};
  } else if (verdict_.is_caused_by(Code::GradientMismatch)) {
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
  return stage_ != Stage::First;
}

}  // namespace isograd::judge
