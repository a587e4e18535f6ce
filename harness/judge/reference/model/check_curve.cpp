#include <cmath>

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {
namespace {

bool follows(const Subject& subject, const FreeRun& reference, const std::vector<double>& losses, bool timed,
             Ledger& ledger) {
  for (int step = 0; step < std::min(std::ssize(losses), std::ssize(reference.token_gaps)); ++step) {
    const double expected = reference.losses[step];
    const double tolerance = curve_tolerance(subject.c.workload.precision, expected, reference.token_gaps[step]);
    if (ledger.score("curve", share(std::abs(losses[step] - expected), tolerance), step)) continue;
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
  if (start - reference.first_batch_at_end <=
      curve_tolerance(subject.c.workload.precision, start, reference.token_gaps.back())) {
    ledger.note("curve", "whether training helps is not judged, since it does not clearly help one device");
    return;
  }
  const trace::PieceReader last = subject.read(subject.c.steps);
  const double end =
      reference::Walk::losses_of(rerun.exact, traced_parameters(subject, subject.c.steps, last), 0).mean();
  if (end < start) return;
  ledger.reject(
      "curve",
      finding_of({Code::NoLearning}, "the first batch's loss went from {} to {}, while one device brings it to {}.",
                 significant(start, 6), significant(end, 6), significant(reference.first_batch_at_end, 6)));
}

}  // namespace

FreeRun run_freely(const Case& c, const Rerun& rerun) {
  const int timed = c.timed_steps > 0 ? c.warmup_steps + c.timed_steps : 0;
  const int gated = std::min(std::max(c.steps, timed), most_gated_curve_steps);
  return rerun.free_run(std::max(c.steps, gated), gated);
}

void check_curve(const Subject& subject, const FreeRun& reference, const Rerun& rerun, Ledger& ledger) {
  std::vector<double> traced(subject.c.steps);
  for (int step = 0; step < subject.c.steps; ++step) traced[step] = global_loss(subject.manifests(step));
  std::vector<double> timed;
  for (const auto& manifests : subject.timed_steps()) timed.push_back(global_loss(manifests));

  for (int step = 0; step < subject.c.steps; ++step)
    ledger.verdict.curve.push_back({step, traced[step], reference.losses[step]});

  if (!ledger.failed() && follows(subject, reference, traced, false, ledger) &&
      follows(subject, reference, timed, true, ledger)) {
    check_learning(subject, rerun, reference, ledger);
  }
}

}  // namespace isograd::judge::model
