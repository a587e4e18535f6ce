// The checks of one step's arithmetic, each of one phase alone.

#include <cmath>

#include "harness/judge/checks.hpp"
#include "harness/judge/diagnosis.hpp"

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

void note_unjudged(Ledger& ledger) {
  std::vector<std::string> names;
  for (const TensorErrors& entry : ledger.verdict.gradients) {
    if (!entry.judged) names.push_back(entry.name);
  }
  if (names.empty()) return;
  ledger.note("gradients",
              cat("not judged, beyond being as small as rounding, since the tolerance is over half their size: ",
                  some_of(names)));
}

/// A wrong count can move the mean by less than bf16's rounding, so it is compared by itself.
bool counts_match(const Evidence& evidence) {
  return std::ranges::all_of(evidence.pieces.manifests(), [&](const trace::Manifest& manifest) {
    int64_t tokens = 0;
    for (const Range& rows : manifest.rows) tokens += evidence.oracle.tokens(rows);
    return manifest.loss_tokens == 0 || manifest.rows.empty() || manifest.loss_tokens == tokens;
  });
}

}  // namespace

bool check_baseline(const Evidence& evidence, const GradientTolerances& tolerances, Ledger& ledger) {
  const double cap = baseline_limit(evidence, tolerances.baseline_error);
  const bool too_coarse = k * tolerances.baseline_error * yardstick_scale(evidence.precision()) > 0.5;
  if (too_coarse && tolerances.baseline_error <= cap) {
    return ledger.abstain(
        {.code = "ill-conditioned",
         .message =
             cat("rounding alone moves this workload's gradient by ", format_percent(tolerances.baseline_error),
                 " at step ", evidence.step,
                 ", even on one device, so a bug could not be told from it. Use a wider model or a finer precision."),
         .step = evidence.step});
  }
  if (ledger.score("baseline", tolerances.baseline_error / cap, evidence.step)) return true;
  if (!std::isfinite(tolerances.baseline_error)) {
    return ledger.reject("baseline",
                         {.code = "non-finite",
                          .message = cat("one device gets NaN or infinity from the subject's parameters at step ",
                                         evidence.step, ". Training has probably diverged; lower lr."),
                          .step = evidence.step});
  }
  const bool like_tf32 =
      evidence.precision() != Precision::Bf16 && tolerances.baseline_error > 1e-4 && tolerances.baseline_error < 5e-3;
  const std::string message = cat(
      "one device's own gradient is ", significant(tolerances.baseline_error, 2), " from the fp64 oracle's at step ",
      evidence.step, ", where rounding explains ", significant(cap, 2), " at most, so it cannot serve as a yardstick. ",
      like_tf32 ? "That is the size of TF32's error: look for TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, or a container that "
                  "forces TF32."
                : "Suspect the device or its libraries.");
  return ledger.reject("baseline", {.code = "baseline-inexact", .message = message, .step = evidence.step});
}

bool check_loss(const Evidence& evidence, Ledger& ledger) {
  const double error = std::abs(global_loss(evidence.pieces.manifests()) - evidence.oracle.loss());
  const bool holds = ledger.score("loss", share(error, loss_tolerance(evidence)), evidence.step);
  if (const std::optional<Finding> rows = explain_rows(evidence)) return ledger.reject("loss", *rows);
  return (holds && counts_match(evidence)) || ledger.reject("loss", explain_loss(evidence));
}

bool review_narrow_miss(const Evidence& evidence, const GradientErrors& errors, GradientTolerances& tolerances,
                        Ledger& ledger) {
  // An fp64 yardstick has room for this already.
  const double used = evidence.precision() == Precision::Fp64 ? 0 : tolerances.used_by(errors);
  if (std::isnan(used) || used <= 1 || used > k) return true;
  const GradientTolerances redrawn = tolerances.redrawn(evidence);
  if (redrawn.used_by(errors) > 1) return true;
  if (evidence.precision() == Precision::Fp32) {
    tolerances = redrawn;
    return true;
  }
  // A bug can be as small as bf16's tolerance, so the wider one must not give a pass.
  return ledger.abstain(
      {.code = "ill-conditioned",
       .message = cat("the gradients use ", significant(used, 2), " times their tolerance at step ", evidence.step,
                      ", but one device's own rounding error varies by as much here, so a bug could not be told from "
                      "it. Use a finer precision, a wider model or a larger batch."),
       .step = evidence.step});
}

bool check_gradients(const GradientEvidence& evidence, const GradientErrors& errors,
                     const GradientTolerances& tolerances, Ledger& ledger) {
  std::vector<std::string> failing;
  for (const std::string& name : evidence.names) {
    const GradientTolerances::Entry& tolerance = tolerances.tensors.at(name);
    const GradientErrors::Entry& error = errors.tensors.at(name);
    const double used = tolerance.used_by(error);
    if (!ledger.score("gradients", used, evidence.step, name)) failing.push_back(name);
    const bool truly_zero = tolerances.is_zero(tolerance);
    list_error(ledger.verdict, name, share(error.l2, truly_zero ? tolerances.norm : tolerance.norm), used,
               tolerance.judged());
  }
  note_unjudged(ledger);
  const bool holds = failing.empty() && ledger.score("gradients", tolerances.scale_used_by(errors), evidence.step,
                                                     "(scale of the whole model)");
  return holds || ledger.reject("gradients", explain_gradients(evidence, tolerances, failing));
}

bool check_grad_norm(const Evidence& evidence, Ledger& ledger) {
  std::map<std::string, double> squares;
  double total = 0;
  for (const auto& [name, gradient] : evidence.gradients)
    total += squares[name] = gradient.to(at::kDouble).square().sum().item<double>();
  const double norm = std::sqrt(total);
  const double tolerance = norm_tolerance(evidence.precision()) +
                           (evidence.subject.native ? 0 : norm_allowance(evidence.gradients, evidence.precision()));
  std::vector<int> wrong;
  bool any = false;
  for (const trace::Manifest& manifest : evidence.pieces.manifests()) {
    if (!manifest.clipping) continue;
    any = true;
    const double used = share(std::abs(manifest.clipping->norm - norm), tolerance * norm);
    if (!ledger.score("grad_norm", used, evidence.step)) wrong.push_back(manifest.rank);
  }
  if (!any) ledger.note("grad_norm", "the trace has no clipping norm");
  return wrong.empty() || ledger.reject("grad_norm", explain_norm(evidence, squares, wrong));
}

bool check_update(const Evidence& evidence, const trace::PieceReader& next, Ledger& ledger) {
  const auto& manifests = evidence.pieces.manifests();
  const auto reported =
      std::ranges::find_if(manifests, [](const trace::Manifest& manifest) { return manifest.clipping.has_value(); });
  double norm = reported == manifests.end() ? 0 : reported->clipping.value_or(trace::Clipping{}).norm;
  if (reported == manifests.end()) {
    for (const auto& [name, gradient] : evidence.gradients) norm = std::hypot(norm, l2(gradient));
  }
  const double lr = evidence.subject.c.workload.optimizer.lr_at(evidence.step);
  std::vector<std::string> failing;
  for (const std::string& name : evidence.subject.names(trace::parameter_kind)) {
    const at::Tensor& before = evidence.parameters.at(name);
    const at::Tensor after = next.assemble(piece_key(trace::parameter_kind, name));
    double used = after.equal(before) ? 0 : INFINITY;
    if (evidence.gradients.contains(name)) {
      evidence.rerun.absorb(name, before, evidence.gradients.at(name), norm);
      const at::Tensor error = evidence.rerun.updated(name, before, evidence.step, {}).sub_(after).abs_();
      used = error.div_(update_tolerance(evidence.precision(), before, lr)).max().item<double>();
    }
    if (!ledger.score("update", used, evidence.step, name)) failing.push_back(name);
  }
  return failing.empty() || ledger.reject("update", explain_update(evidence, next, failing));
}

}  // namespace isograd::judge
