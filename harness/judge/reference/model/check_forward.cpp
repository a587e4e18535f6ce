// The checks of one device's own rerun, and of the subject's loss and reduction.

#include <ranges>

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

/// How far the oracle's whole gradient moves, relative to itself, when each parameter moves by one rounding of the
/// baseline's precision. It is in fp64, so it shows the workload's own sensitivity, whatever the device does.
double rounding_sensitivity(const Step& step, int draw) {
  const auto walk = [&](const Visit& visit) {
    reference::Walk oracle(step.rerun.oracle, step.parameters, step.index, step.anchors);
    reference::Walk moved(step.rerun.oracle, nudged(step.parameters, baseline_eps(step.precision()) / 2, draw),
                          step.index, step.anchors);
    walk_back({&oracle, &moved}, visit);
  };
  return GradientTolerances(measure(walk, nullptr), {}).baseline_error;
}

/// Whether fp16's error is that of gradients which underflow, since a larger loss scale mends it.
bool underflows(const Step& step, double cap) {
  reference::Anchors anchors = step.anchors;
  for (int tries = 0; tries < 4 && step.precision() == Precision::Fp16; ++tries) {
    anchors.loss_scale *= 16;
    const auto walk = [&](const Visit& visit) {
      reference::Walk oracle(step.rerun.oracle, step.parameters, step.index, anchors);
      reference::Walk baseline(step.rerun.baseline, step.parameters, step.index, anchors);
      walk_back({&oracle, &baseline}, visit);
    };
    if (GradientTolerances(measure(walk, nullptr), {}).baseline_error <= cap) return true;
  }
  return false;
}

/// A wrong count can move the mean by less than bf16's rounding, so it is compared by itself.
bool counts_match(const Step& step) {
  return std::ranges::all_of(step.pieces.manifests(), [&](const trace::Manifest& manifest) {
    return manifest.loss_tokens == 0 || manifest.rows.empty() ||
           manifest.loss_tokens == share_of(step.oracle, manifest).tokens;
  });
}

}  // namespace

at::Tensor positions_of(const trace::Manifest& manifest, int64_t seq_len) {
  return reference::indices_of(manifest.positions.empty() ? std::vector{Range{0, seq_len}} : manifest.positions);
}

Share share_of(const Losses& losses, const trace::Manifest& manifest) {
  const at::Tensor rows = reference::indices_of(manifest.rows);
  const auto sum = [&](const at::Tensor& all) {
    return all.index_select(0, rows).index_select(1, positions_of(manifest, all.size(1))).sum();
  };
  return {sum(losses.of_tokens).item<double>(), sum(losses.counted).item<int64_t>()};
}

double baseline_limit(const Step& step, double error) {
  double cap = baseline_cap(step.precision());
  // Past the cap, either the device is at fault or the workload amplifies rounding, as a very narrow model can. Where
  // one token does, the sensitivity is nearly one random number, so the device is blamed only after several draws.
  for (int draw = 0; error > cap && draw <= further_baselines; ++draw)
    cap = std::max(cap, k * rounding_sensitivity(step, draw));
  return cap;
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
  if (tolerances.baseline_error > cap && underflows(step, cap)) {
    return ledger.abstain(finding_of({Code::IllConditioned, step.index},
                                     "at a loss scale of {:g}, underflow moves this workload's gradient by {} at step "
                                     "{}, even on one device. Use a larger loss_scale.",
                                     step.choices.anchors.loss_scale, format_percent(tolerances.baseline_error),
                                     step.index));
  }
  if (ledger.score("baseline", tolerances.baseline_error / cap, step.index)) return true;
  if (!std::isfinite(tolerances.baseline_error)) {
    return ledger.reject("baseline", finding_of({Code::NonFinite, step.index},
                                                "one device gets NaN or infinity from the subject's parameters at "
                                                "step {}. Training has probably diverged; lower lr.",
                                                step.index));
  }
  const bool like_tf32 =
      !is_mixed(step.precision()) && tolerances.baseline_error > 1e-4 && tolerances.baseline_error < 5e-3;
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
  double tolerance = step.loss_tolerance();
  // Where the tokens are few or alike, the error is nearly one random number, so a miss gets more baselines.
  const bool is_redrawn = error > tolerance && counts_match(step);
  for (int draw = 1; is_redrawn && draw <= further_baselines; ++draw) {
    const auto losses = [&](const reference::Model& model) {
      return reference::Walk::losses_of(model, step.redrawn_parameters(draw), step.index, step.anchors).of_tokens;
    };
    raise_to(tolerance, loss_tolerance(step.precision(), losses(step.rerun.oracle), losses(step.rerun.baseline),
                                       step.oracle.tokens()));
  }
  if (is_redrawn && error <= tolerance && is_mixed(step.precision()))
    ledger.withhold(within_luck("the loss uses", share(error, step.loss_tolerance()), step.index));
  const bool holds = ledger.score("loss", share(error, tolerance), step.index);
  if (const std::optional<Finding> rows = explain_rows(step)) return ledger.reject("loss", *rows);
  return (holds && counts_match(step)) || ledger.reject("loss", explain_loss(step));
}

/// In a 16-bit case such sums hide in the tolerance. But a sum in fp32 of several ranks' terms is hardly ever a 16-bit
/// number, let alone in all of a tensor.
bool check_reduction_type(const Step& step, Ledger& ledger) {
  if (step.layout().dp() == 1) return true;
  constexpr int64_t looked_at = 4096;
  constexpr int64_t least_terms = 32;
  std::map<at::ScalarType, Names> narrow;
  size_t tensors = 0;
  for (const ParameterSpec& spec : step.subject.model.parameters) {
    // One rank may have all of an expert's gradient, and of a word's.
    const bool is_summed = step.subject.c.workload.trains(spec) && spec.expert < 0 && spec.role != Role::Embedding;
    if (!is_summed || step.pieces.is_sketched(step.evidence.key(spec.name))) continue;
    const at::Tensor values =
        step.evidence.gradient(spec.name, {0, std::min(looked_at, elements(spec.shape))}) * step.anchors.loss_scale;
    if (values.count_nonzero().item<int64_t>() < least_terms) continue;
    ++tensors;
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      if (values.to(dtype).to(at::kDouble).equal(values)) narrow[dtype].push_back(spec.name);
    }
  }
  for (const auto& [dtype, names] : std::views::reverse(narrow)) {
    if (names.size() < 2 || 2 * names.size() <= tensors) continue;
    const char* type = dtype == at::kHalf ? "fp16" : "bf16";
    return ledger.reject("gradients",
                         finding_of({Code::CoarseReduction, step.index, {}, names},
                                    "at step {}, {} of {} reduced gradients ({}) hold nothing but {} numbers, so the "
                                    "{} data-parallel ranks sum them in {}, where the case asks for {}.",
                                    step.index, names.size(), tensors, some_of(names), type, step.layout().dp(), type,
                                    step.precision() == Precision::Fp64 ? "fp64" : "fp32"));
  }
  return true;
}

}  // namespace isograd::judge::model
