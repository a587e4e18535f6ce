#include "harness/judge/reference/model/rerun.hpp"

#include <ATen/DeviceAccelerator.h>

#include "harness/judge/reference/model/choices.hpp"
#include "harness/judge/tolerance.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/slices.hpp"
#include "harness/support/system.hpp"
#include "reference/training.hpp"

namespace isograd::judge::model {
namespace {

/// A checkpoint's weights are often bf16 values already. Rounding them after a small update then undoes that whole
/// update, which is no noise, and would make a yardstick four times too long.
bool rounds_updates_away(const Workload& workload) {
  return workload.precision == Precision::Bf16 && workload.checkpoint != nullptr;
}

}  // namespace

JudgePlan fit_to_machine(const Subject& subject, const fs::path& scratch) {
  const at::Device device(subject.header.device);
  JudgeRoom room{usable_memory(), 0, static_cast<int64_t>(fs::space(scratch).available)};
  if (!device.is_cpu()) {
    at::globalContext().lazyInitDevice(device.type());
    room.device_bytes = static_cast<int64_t>(at::accelerator::getMemoryInfo(at::accelerator::getDeviceIndex()).first);
  }
  const JudgePlan plan = plan_judge(subject.c, room);
  if (plan.disk_bytes > room.disk_bytes) {
    fail("the judge needs about {} of disk in {}, which has {} free; set ISOGRAD_SCRATCH to a folder with more",
         format_bytes(static_cast<double>(plan.disk_bytes)), quote(scratch.string()),
         format_bytes(static_cast<double>(room.disk_bytes)));
  }
  return plan;
}

Rerun::Rerun(const Subject& subject, const Workplace& workplace, const JudgePlan& plan, bool library_softmax)
    : plan(plan),
      exact(subject.c.workload, Precision::Fp64,
            {at::Device(plan.oracle_on_device ? subject.header.device : "cpu"),
             plan.chunks,
             {workplace.scratch, plan.kept_bytes},
             workplace.progress}),
      oracle(subject.c.workload, Precision::Fp64,
             {exact.setting.device, plan.chunks, exact.setting.spill, workplace.progress, library_softmax,
              rounds_updates_away(subject.c.workload)}),
      baseline(subject.c.workload, baseline_of(subject.c.workload.precision),
               {subject.header.device, plan.chunks, exact.setting.spill, workplace.progress, library_softmax,
                /*bf16_matrices=*/false, baseline_of(subject.c.orthogonalises_in())}),
      c_(subject.c),
      lossy_curve_(subject.may_have_lossy_softmax()) {}

FreeRun Rerun::free_run(const std::vector<reference::Anchors>& steps, int gated, int draw) const {
  // It does not depend on the layout, so a suite's cases share it. An entry is a few numbers.
  static std::map<std::string, FreeRun> known;
  std::string key = fmt::format("{} {} {} {} {} {} {}", workload_hash(c_), c_.steps, baseline.setting.device.str(),
                                lossy_curve_, static_cast<int>(c_.orthogonalises_in()), gated, draw);
  for (const reference::Anchors& anchors : steps) key += ' ' + fingerprint(anchors);
  if (!known.contains(key)) known[key] = train_freely(steps, gated, draw);
  FreeRun run = known[key];
  run.anchors = steps;
  return run;
}

FreeRun Rerun::train_freely(const std::vector<reference::Anchors>& steps, int gated, int draw) const {
  // Calls `visit(step, losses, training)` after each step.
  const auto train = [&](const reference::Model& usual, Precision precision, bool lossy, int count, int updates,
                         auto visit) {
    reference::Setting setting = usual.setting;
    setting.library_softmax = lossy;
    setting.progress = [&](const std::string& text) { usual.setting.progress("one device's own run, " + text); };
    const reference::Model model(c_.workload, precision, setting);
    const Parameters first = reference::initial_parameters(c_.workload);
    reference::Training training(
        model, draw > 0 && precision != Precision::Fp64 ? nudged(first, baseline_eps(precision), draw) : first);
    for (int step = 0; step < count; ++step) {
      const bool is_last = step + 1 == count && step >= updates;
      visit(step,
            is_last ? reference::Walk::losses_of(model, training.parameters(), step, steps[step])
                    : training.step(steps[step]),
            training);
    }
  };
  FreeRun run;
  std::vector<at::Tensor> token_losses;
  train(exact, Precision::Fp64, false, static_cast<int>(steps.size()), c_.steps,
        [&](int step, const Losses& losses, const reference::Training& training) {
          run.losses.push_back(losses.mean());
          if (step < gated) token_losses.push_back(losses.of_tokens);
          if (step + 1 == c_.steps)
            run.first_batch_at_end = reference::Walk::losses_of(exact, training.parameters(), 0, steps.front()).mean();
        });
  train(baseline, baseline_of(c_.workload.precision), lossy_curve_, gated, 0,
        [&](int step, const Losses& losses, const reference::Training& /*training*/) {
          run.token_gaps.push_back(l2(losses.of_tokens - token_losses[step]) /
                                   std::sqrt(static_cast<double>(losses.tokens())));
        });
  return run;
}

void walk_back(const std::vector<reference::Walk*>& walks, const Visit& visit) {
  while (const std::optional<reference::GradientBlock> block = walks.front()->next()) {
    std::vector<at::Tensor> others;
    for (size_t i = 1; i < walks.size(); ++i) {
      const std::optional<reference::GradientBlock> other = walks[i]->next();
      if (!other || other->parameter->name != block->parameter->name)
        fail("two reruns give their gradients in different orders");
      others.push_back(other->values);
    }
    for (const Range& span : slices_of(block->span)) {
      const auto cut = [&](const at::Tensor& values) {
        return values.narrow(0, span.begin - block->span.begin, span.size()).cpu().to(at::kDouble);
      };
      Slice slice{block->parameter->name, elements(block->parameter->shape), span, cut(block->values)};
      std::ranges::transform(others, std::back_inserter(slice.reruns), cut);
      visit(slice);
    }
  }
}

Parameters nudged(Parameters parameters, double unit, uint64_t seed) {
  return [parameters = std::move(parameters), unit, seed](const ParameterSpec& spec, Range span) {
    const RandomStream random(seed, "nudge/" + spec.name);
    at::Tensor values = parameters(spec, span).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
    auto* value = values.data_ptr<double>();
    for (int64_t index = span.begin; index < span.end; ++index) *value++ *= 1 + unit * (2 * random.uniform(index) - 1);
    return values;
  };
}

}  // namespace isograd::judge::model
