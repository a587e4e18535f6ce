// The checks of one device's own rerun, and of the subject's loss.

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

/// How far the oracle's whole gradient moves, relative to itself, when each parameter moves by one rounding of the
/// baseline's precision. It is in fp64, so it shows the workload's own sensitivity, whatever the device does.
double rounding_sensitivity(const Step& step) {
  const auto walk = [&](const Visit& visit) {
    reference::Walk oracle(step.rerun.oracle, step.parameters, step.index);
    reference::Walk moved(step.rerun.oracle, nudged(step.parameters, baseline_eps(step.precision()) / 2, /*seed=*/0),
                          step.index);
    walk_back({&oracle, &moved}, visit);
  };
  return GradientTolerances(measure(walk, nullptr), {}).baseline_error;
}

/// A wrong count can move the mean by less than bf16's rounding, so it is compared by itself.
bool counts_match(const Step& step) {
  return std::ranges::all_of(step.pieces.manifests(), [&](const trace::Manifest& manifest) {
    int64_t tokens = 0;
    for (const Range& rows : manifest.rows) tokens += step.oracle.tokens(rows);
    return manifest.loss_tokens == 0 || manifest.rows.empty() || manifest.loss_tokens == tokens;
  });
}

}  // namespace

double baseline_limit(const Step& step, double error) {
  const double cap = baseline_cap(step.precision());
  // Past the cap, either the device is at fault or the workload amplifies rounding, as a very narrow model can.
  return error > cap ? std::max(cap, k * rounding_sensitivity(step)) : cap;
}

bool check_baseline(const Step& step, const GradientTolerances& tolerances, Ledger& ledger) {
  const double cap = baseline_limit(step, tolerances.baseline_error);
  const bool too_coarse = tolerances.baseline_error * yardstick_scale(step.precision()) > coarsest_baseline;
  if (too_coarse && tolerances.baseline_error <= cap) {
    return ledger.abstain(
        finding_of({Code::IllConditioned, step.index},
                   "rounding alone moves this workload's gradient by {} at step {}, even on one device, "
                   "so a bug could not be told from it. Use a wider model or a finer precision.",
                   format_percent(tolerances.baseline_error), step.index));
  }
  if (ledger.score("baseline", tolerances.baseline_error / cap, step.index)) return true;
  if (!std::isfinite(tolerances.baseline_error)) {
    return ledger.reject("baseline", finding_of({Code::NonFinite, step.index},
                                                "one device gets NaN or infinity from the subject's parameters at "
                                                "step {}. Training has probably diverged; lower lr.",
                                                step.index));
  }
  const bool like_tf32 =
      step.precision() != Precision::Bf16 && tolerances.baseline_error > 1e-4 && tolerances.baseline_error < 5e-3;
  const std::string message = fmt::format(
      "one device's own gradient is {} from the fp64 oracle's at step {}, where rounding explains {} at most, so it "
      "cannot serve as a yardstick. {}",
      significant(tolerances.baseline_error, 2), step.index, significant(cap, 2),
      like_tf32 ? "That is the size of TF32's error: look for TORCH_ALLOW_TF32_CUBLAS_OVERRIDE, or a container that "
                  "forces TF32."
                : "Suspect the device or its libraries.");
  return ledger.reject("baseline", {.code = Code::BaselineInexact, .message = message, .step = step.index});
}

bool check_loss(const Step& step, Ledger& ledger) {
  const double error = std::abs(global_loss(step.pieces.manifests()) - step.oracle.mean());
  const bool holds = ledger.score("loss", share(error, step.loss_tolerance()), step.index);
  if (const std::optional<Finding> rows = explain_rows(step)) return ledger.reject("loss", *rows);
  return (holds && counts_match(step)) || ledger.reject("loss", explain_loss(step));
}

}  // namespace isograd::judge::model
