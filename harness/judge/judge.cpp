#include "harness/judge/judge.hpp"

#include <ATen/DeviceAccelerator.h>
#include <ATen/Parallel.h>

#include <future>

#include "harness/bench/summary.hpp"
#include "harness/judge/checks.hpp"
#include "harness/judge/diagnosis.hpp"
#include "harness/judge/replicas.hpp"
#include "harness/judge/script/judge.hpp"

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

Replicas::Ranks ranks_of(const Subject& subject, int step) {
  const Layout& layout = subject.c.layout_at(step);
  const Mesh mesh(layout);
  Replicas::Ranks ranks{mesh, {}};
  for (int rank = 0; rank < layout.world_size() && !subject.native && layout.tp > 1; ++rank)
    ranks.readers.push_back(mesh.dp_index(rank));
  return ranks;
}

/// Anchored: both reruns start from the subject's own parameters, so rounding never piles up over steps.
bool judge_step(const Subject& subject, Rerun& rerun, int step, const trace::PieceReader& pieces,
                const trace::PieceReader& next, Replicas& replicas, Ledger& ledger) {
  const Tensors parameters = subject.assemble(pieces, trace::parameter_kind);
  auto baseline = alongside(subject, [&] { return rerun.baseline(parameters, step); });
  Evidence evidence{subject, rerun, step, pieces, parameters, rerun.oracle(parameters, step, {}), baseline.get()};
  GradientTolerances tolerances(evidence);
  evidence.baseline.gradients.clear();
  evidence.gradients = subject.assemble(pieces, trace::gradient_kind);
  const GradientEvidence gradients{step,
                                   pieces,
                                   trace::gradient_kind,
                                   subject.names(trace::gradient_kind),
                                   evidence.gradients,
                                   evidence.oracle.gradients,
                                   evidence.spread(),
                                   [&] { return rivals_of(evidence); },
                                   true};
  const GradientErrors errors(gradients);
  return check_baseline(evidence, tolerances, ledger) && check_loss(evidence, ledger) &&
         replicas.check_gradients(pieces, gradients.kind, gradients.names, ranks_of(subject, step), tolerances, step,
                                  ledger) &&
         review_narrow_miss(evidence, errors, tolerances, ledger) &&
         check_gradients(gradients, errors, tolerances, ledger) && check_grad_norm(evidence, ledger) &&
         replicas.check_parameters(next, subject.names(trace::parameter_kind), ranks_of(subject, step + 1), parameters,
                                   step + 1, ledger) &&
         check_update(evidence, next, ledger);
}

/// Stops at the first failure: it is the place of the fault, and the rest would be its consequences.
void judge_steps(const Subject& subject, Rerun& rerun, Ledger& ledger) {
  trace::PieceReader pieces = subject.read(0);
  Replicas replicas;
  if (!replicas.check_parameters(pieces, subject.names(trace::parameter_kind), ranks_of(subject, 0), {}, 0, ledger) ||
      !check_init(subject, pieces, rerun, ledger))
    return;
  for (int step = 0; step < subject.c.steps; ++step) {
    trace::PieceReader next = subject.read(step + 1);
    if (!judge_step(subject, rerun, step, pieces, next, replicas, ledger)) return;
    pieces = std::move(next);
  }
}

}  // namespace

Verdict judge_trace(const fs::path& folder) {
  trace::Header header = trace::read_header(folder);
  if (header.script) return script::judge_script(folder, header);
  const Subject subject(folder, std::move(header));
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
  std::vector<Round> rounds;
  if (subject.c.timed_steps > 0) rounds.emplace_back(folder, subject.c);
  summarise({subject.c, subject.native, device.is_cpu(), subject.header.goes_by_cpu_time(), rounds,
             subject.manifests(subject.c.steps - 1)},
            ledger.verdict);
  if (device.is_cuda()) at::accelerator::emptyCache();
  return ledger.close();
}

}  // namespace isograd::judge
