#include "harness/judge/judge.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>

#include <future>

#include "harness/judge/checks.hpp"

namespace isograd::judge {
namespace {

bool is_small(const Subject& subject) { return subject.model.parameter_count() < 2'000'000; }

/// A small model gains nothing from threads within a kernel, so its reruns go side by side. A large one's take
/// turns, to save memory.
template <class Task>
auto alongside(const Subject& subject, Task task) {
  return std::async(is_small(subject) ? std::launch::async : std::launch::deferred, [task] {
    at::init_num_threads();
    return task();
  });
}

/// Anchored: both reruns start from the subject's own parameters, so rounding never piles up over steps.
bool judge_step(const Subject& subject, Rerun& rerun, int step, const trace::PieceReader& pieces,
                const trace::PieceReader& next, Ledger& ledger) {
  const Tensors parameters = subject.assemble(pieces, trace::parameter_kind);
  auto baseline = alongside(subject, [&] { return rerun.baseline(parameters, step); });
  Evidence evidence{subject, rerun, step, pieces, parameters, rerun.oracle(parameters, step, {}), baseline.get()};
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

  static const int all_threads = at::get_num_threads();
  at::set_num_threads(is_small(subject) ? 1 : all_threads);

  const at::Device device(subject.header.device);
  // Two reruns, so that a large model's optimizer state is freed before the free run makes its own.
  std::unique_ptr<Rerun> anchored = make_reference_rerun(subject.c, device);
  const std::unique_ptr<Rerun> free = make_reference_rerun(subject.c, device);
  auto free_run = alongside(subject, [&] { return run_freely(subject.c, *free); });
  judge_steps(subject, *anchored, ledger);
  anchored.reset();
  check_curve(subject, free_run.get(), *free, ledger);
  check_participation(subject, ledger);
  check_balance(subject, ledger);
  check_memory(subject, ledger);
  check_traffic(subject, ledger);
  summarise_measurements(subject, ledger.verdict);
  if (device.is_cuda()) at::accelerator::emptyCache();
  return ledger.close();
}

}  // namespace isograd::judge
