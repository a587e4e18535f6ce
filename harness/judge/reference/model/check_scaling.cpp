// The checks of fp16's loss scaler.

#include "harness/judge/reference/model/step.hpp"
#include "harness/judge/reference/model/update.hpp"

namespace isograd::judge::model {
namespace {

bool has_overflow(const Step& step) {
  return std::ranges::any_of(step.evidence.names, [&](const std::string& name) {
    const std::string key = step.evidence.key(name);
    return std::ranges::any_of(step.pieces.entries().at(key).parts,
                               [&](const trace::Part& part) { return !std::isfinite(step.pieces.squares(key, part)); });
  });
}

/// A rank's partial sum can be larger than one device's whole one, so one device gets a larger scale.
bool is_near_overflow(const Step& step) {
  reference::Anchors anchors = step.anchors;
  anchors.loss_scale *= k;
  reference::Walk walk(step.rerun.baseline, step.parameters, step.index, anchors);
  while (const std::optional<reference::GradientBlock> block = walk.next()) {
    if (!block->values.isfinite().all().item<bool>()) return true;
  }
  return false;
}

}  // namespace

bool check_scaling(const Step& step, double right_scale, Ledger& ledger) {
  std::map<std::pair<bool, double>, std::vector<int>> ways;
  for (const trace::Manifest& manifest : step.pieces.manifests()) {
    if (manifest.scaling) ways[{manifest.scaling->skipped, manifest.scaling->scale}].push_back(manifest.rank);
    if (!manifest.scaling && manifest.tokens > 0) throw trace::Damaged("rank {} gives no loss scale", manifest.rank);
  }
  if (ways.size() > 1) {
    Strings parts;
    for (const auto& [way, ranks] : ways)
      parts.push_back(fmt::format("{} by {} at a loss scale of {:g}", way.first ? "skipped" : "taken",
                                  numbered("rank", ranks), way.second));
    return ledger.reject("scaling", finding_of({Code::SkipsDiffer, step.index, ways.begin()->second},
                                               "step {} is {}. Each rank probably looks for overflow in its own shard "
                                               "of the gradients alone. Reduce that flag over all ranks.",
                                               step.index, join(parts, ", and ")));
  }
  if (step.anchors.loss_scale != right_scale) {
    const bool is_resumed = step.subject.c.resume_from && step.index == step.subject.c.resume_step;
    return ledger.reject(
        "scaling",
        finding_of({Code::LossScale, step.index},
                   "the loss scale is {:g} at step {}, but the skips so far make it {:g}.{}", step.anchors.loss_scale,
                   step.index, right_scale,
                   is_resumed ? " This is the first step after the load, so the checkpoint probably loses it." : ""));
  }
  if (step.anchors.is_skipped && !has_overflow(step))
    return ledger.reject("scaling", finding_of({Code::LossScale, step.index},
                                               "step {} is skipped, though all its gradients are finite.", step.index));
  if (!step.anchors.is_skipped && step.index == step.subject.c.workload.overflow_step)
    return ledger.reject(
        "scaling",
        finding_of({Code::LossScale, step.index},
                   "step {} is taken, though it is the overflow_step, at which a gradient is set to infinity.",
                   step.index));
  return ledger.score("scaling", 0);
}

bool check_skipped_step(const Step& step, const trace::PieceReader& after, Ledger& ledger) {
  if (step.index != step.subject.c.workload.overflow_step && !is_near_overflow(step)) {
    return ledger.reject("scaling",
                         finding_of({Code::NonFinite, step.index},
                                    "the gradients hold NaN or infinity at step {}, and the loss scaler takes that for "
                                    "an overflow. But one device has none even at {:g} times that scale.",
                                    step.index, k));
  }
  Names moved;
  std::ranges::copy_if(step.evidence.parameters, std::back_inserter(moved),
                       [&](const std::string& name) { return !is_unchanged(step, after, name); });
  return moved.empty() ||
         ledger.reject("update", finding_of({Code::UpdateMismatch, step.index, {}, moved},
                                            "{} of {} parameters ({}) change at step {}, which the loss scaler skips.",
                                            moved.size(), step.evidence.parameters.size(), some_of(moved), step.index));
}

}  // namespace isograd::judge::model
