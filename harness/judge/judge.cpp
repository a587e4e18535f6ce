#include "harness/judge/judge.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>

#include "harness/judge/checks.hpp"

namespace isograd::judge {
namespace {

/// Anchored: both reruns start from the subject's own parameters, so rounding never piles up over steps.
bool judge_step(const Subject& subject, Rerun& rerun, int step, const trace::PieceReader& pieces,
                const trace::PieceReader& next, Ledger& ledger) {
  const Tensors parameters = subject.assemble(pieces, trace::parameter_kind);
  Evidence evidence{
      subject, rerun, step, pieces, parameters, rerun.oracle(parameters, step, {}), rerun.baseline(parameters, step)};
  const GradientTolerances tolerances(evidence);
  evidence.baseline.gradients.clear();
  evidence.gradients = subject.assemble(pieces, trace::gradient_kind);
  return check_baseline(evidence, tolerances, ledger) && check_loss(evidence, ledger) &&
         check_replicas(subject, pieces, trace::gradient_kind, step, ledger) &&
         check_gradients(evidence, tolerances, ledger) && check_grad_norm(evidence, ledger) &&
         check_replicas(subject, next, trace::parameter_kind, step + 1, ledger) && check_update(evidence, next, ledger);
}

/// Stops at the first failure: it is the place of the fault, and the rest would be its consequences.
void judge_steps(const Subject& subject, Rerun& rerun, Ledger& ledger) {
  trace::PieceReader pieces = subject.read(0);
  if (!check_replicas(subject, pieces, trace::parameter_kind, 0, ledger) || !check_init(subject, pieces, rerun, ledger))
    return;
  for (int step = 0; step < subject.c.steps; ++step) {
    trace::PieceReader next = subject.read(step + 1);
    if (!judge_step(subject, rerun, step, pieces, next, ledger)) return;
    pieces = std::move(next);
  }
}

}  // namespace

Verdict judge_trace(const fs::path& folder) {
  const Subject subject(folder);
  Ledger ledger;
  if (!check_coverage(subject, ledger)) {
    ledger.verdict.metrics.explain_gaps("the trace is incomplete");
    return ledger.close();
  }
  // Threads would only slow a small model, whose judging overlaps the next case.
  static const int all_threads = at::get_num_threads();
  at::set_num_threads(subject.model.parameter_count() < 2'000'000 ? 1 : all_threads);

  const at::Device device(subject.header.device);
  // Two reruns, so that the first one's optimizer state is freed before the free run makes its own.
  judge_steps(subject, *make_reference_rerun(subject.c, device), ledger);
  check_curve(subject, *make_reference_rerun(subject.c, device), ledger);
  check_participation(subject, ledger);
  check_balance(subject, ledger);
  check_memory(subject, ledger);
  check_traffic(subject, ledger);
  summarise_measurements(subject, ledger.verdict);
  if (device.is_cuda()) at::accelerator::emptyCache();
  return ledger.close();
}

}  // namespace isograd::judge
