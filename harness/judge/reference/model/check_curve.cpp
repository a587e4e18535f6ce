#include <cmath>

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

/// An fp64 subject's yardstick is scaled down from fp32's, unless its optimizer is as coarse as the baseline's.
double tolerance_of(const Case& c, double loss, double token_gap) {
  const bool has_coarse_muon = c.workload.optimizer.kind == OptimizerKind::Muon && is_mixed(c.orthogonalises_in());
  return curve_tolerance(has_coarse_muon ? baseline_of(c.workload.precision) : c.workload.precision, loss, token_gap);
}

/// Adam moves an element whose gradient is all rounding by a whole step, in either direction. One such element can make
/// most of the gap, which is then nearly one random number, and one baseline's can be small by luck.
double widest_gap(const Rerun& rerun, const FreeRun& first, int step) {
  double gap = first.token_gaps[step];
  for (int draw = 1; draw <= further_baselines; ++draw)
    raise_to(gap, rerun.free_run(first.anchors, static_cast<int>(first.token_gaps.size()), draw).token_gaps[step]);
  return gap;
}

/// Adam and Muon magnify such a gradient, and every baseline's may be exactly zero where the subject's is not.
std::optional<std::string> unjudged_matrix(const Subject& subject, const Verdict& verdict) {
  if (subject.c.workload.optimizer.kind == OptimizerKind::Sgd) return std::nullopt;
  for (const auto& gradient : verdict.gradients) {
    if (!gradient.judged && subject.parameter(gradient.name).role == Role::Projection) return gradient.name;
  }
  return std::nullopt;
}

bool follows(const Subject& subject, const Rerun& rerun, const FreeRun& reference, const std::vector<double>& losses,
             bool timed, Ledger& ledger) {
  for (int step = 0; step < std::min(std::ssize(losses), std::ssize(reference.token_gaps)); ++step) {
    const double expected = reference.losses[step];
    const double error = std::abs(losses[step] - expected);
    const double usual = tolerance_of(subject.c, expected, reference.token_gaps[step]);
    const double tolerance =
        error > usual ? tolerance_of(subject.c, expected, widest_gap(rerun, reference, step)) : usual;
    if (error > usual && error <= tolerance && is_mixed(subject.c.workload.precision))
      return ledger.abstain(within_luck("the loss curve uses", share(error, usual), step));
    if (const auto noise = unjudged_matrix(subject, ledger.verdict); noise && error > tolerance && step > 0) {
      return ledger.abstain(finding_of(
          {Code::IllConditioned, step, {}, {*noise}},
          "the loss leaves one device's at step {}, but the gradient of {} is mostly rounding, which the optimizer "
          "makes a whole step. So a bug could not be told from it. Use longer rows, or optimizer=sgd.",
          step, *noise));
    }
    if (ledger.score("curve", share(error, tolerance), step)) continue;
    const std::string message = fmt::format(
        "{} at step {} is {}, but one device reaches {}, and rounding explains {} at most. {}",
        timed ? "the timed pass's loss" : "the loss", step, significant(losses[step], 10), significant(expected, 10),
        significant(tolerance, 2),
        timed ? "The traced pass was right, so suspect a race that tracing hides, or a kernel that only runs untraced."
              : "Each step was right by itself, so small errors add up.");
    return ledger.reject("curve", {.code = Code::CurveDiverges, .message = message, .step = step});
  }
  return true;
}

void check_learning(const Subject& subject, const Rerun& rerun, const FreeRun& reference, Ledger& ledger) {
  const double start = reference.losses.front();
  // If one device barely gains, that is the workload's doing, and rounding could turn the sign.
  if (start - reference.first_batch_at_end <= tolerance_of(subject.c, start, reference.token_gaps.back())) {
    ledger.note("curve", "whether training helps is not judged, since it does not clearly help one device");
    return;
  }
  const trace::PieceReader last = subject.read(subject.c.steps);
  const double end = reference::Walk::losses_of(rerun.exact, traced_parameters(subject, subject.c.steps, last), 0,
                                                reference.anchors.front())
                         .mean();
  if (end < start) return;
  ledger.reject(
      "curve",
      finding_of({Code::NoLearning}, "the first batch's loss went from {} to {}, while one device brings it to {}.",
                 significant(start, 6), significant(end, 6), significant(reference.first_batch_at_end, 6)));
}

}  // namespace

FreeRuns run_freely(const Subject& subject, const Rerun& rerun) {
  const auto run = [&](const std::vector<reference::Anchors>& steps) {
    return rerun.free_run(steps, std::min(static_cast<int>(steps.size()), trace::most_gated_curve_steps));
  };
  std::vector<reference::Anchors> traced;
  for (int step = 0; step < subject.c.steps; ++step)
    traced.push_back(Choices(subject, step, subject.manifests(step)).anchors);
  std::vector<reference::Anchors> timed;
  bool agree = true;
  for (const Manifests& manifests : subject.timed_steps()) {
    const auto step = static_cast<int>(timed.size());
    if (step == trace::most_gated_curve_steps) break;
    timed.push_back(Choices(subject, step, manifests, /*timed=*/true).anchors);
    agree = agree && (step >= subject.c.steps || fingerprint(timed.back()) == fingerprint(traced[step]));
  }
  if (!agree) return {run(traced), run(timed)};
  const FreeRun both = run(timed.size() > traced.size() ? timed : traced);
  return {both, both};
}

void check_curve(const Subject& subject, const FreeRuns& runs, const Rerun& rerun, Ledger& ledger) {
  const FreeRun& reference = runs.traced;
  std::vector<double> traced(subject.c.steps);
  for (int step = 0; step < subject.c.steps; ++step) traced[step] = global_loss(subject.manifests(step));
  std::vector<double> timed;
  for (const auto& manifests : subject.timed_steps()) timed.push_back(global_loss(manifests));

  for (int step = 0; step < subject.c.steps; ++step)
    ledger.verdict.curve.push_back({step, traced[step], reference.losses[step]});

  if (!ledger.failed() && follows(subject, rerun, reference, traced, false, ledger) &&
      follows(subject, rerun, runs.timed, timed, true, ledger)) {
    check_learning(subject, rerun, reference, ledger);
  }
}

}  // namespace isograd::judge::model
