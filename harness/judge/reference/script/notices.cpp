// What a script's verdict says of how its runs were made.

#include "harness/judge/reference/script/checks.hpp"

namespace isograd::judge::script {

void notice(Ledger& ledger, Code code, const std::string& message) {
  if (ledger.verdict.find(code) == nullptr) ledger.verdict.findings.push_back({code, message});
}

void give_notices(const Step& step, Ledger& ledger) {
  if (step.any(&Record::dropout))
    notice(ledger, Code::DropoutOff,
           "dropout was switched off in both runs, since its masks could not be replayed, or to find a cause.");
  if (step.script.accepts(Code::BatchNorm) && !step.parallel.records.front().batchnorms.empty())
    notice(ledger, Code::BatchNormFrozen,
           "BatchNorm used its running statistics in both runs, so its batch statistics are not judged.");
  const Record& alone = step.plain.records.front();
  if (alone.replay.shared_masks) {
    notice(ledger, Code::SharedMasks,
           fmt::format(
               "data-parallel ranks draw the same masks for different samples, as in {}. To give each its own, seed "
               "each rank differently after the model is made.",
               quote(*alone.replay.shared_masks)));
  }
  if (alone.replay.loaded || alone.replay.fed) {
    ledger.note("samples",
                fmt::format("one process was given the ranks' {}, {}", alone.replay.fed ? "inputs" : "batches",
                            alone.replay.in_turns ? "in turn" : "joined"));
  }
  // A wrapper may overwrite the other ranks' buffers with the first's, so only that one's tell.
  if (const auto buffer = step.index > 0 ? find_differing_buffer(step, 1) : std::nullopt) {
    notice(ledger, Code::BuffersDiffer,
           fmt::format("at step {}, the buffer {} has other values on rank 0 than in one process. It is probably "
                       "updated from the rank's own samples alone.",
                       step.index, printable(buffer->first)));
  }
  if (alone.takes_schedule) ledger.note("update", "one process was given the parallel run's learning rate");
  if (!alone.coarse_updates.empty())
    ledger.note("update", fmt::format("the optimizer computes in {}, and is judged at that",
                                      alone.coarse_updates.begin()->second));
  if (alone.rescaled && !(alone.factor_by_hand && step.parallel.records.front().factor_by_hand)) {
    notice(ledger, Code::RescaledByHand,
           "the script changes its gradients between backward and the step. If it clips them, a wrong scale "
           "is hidden; call isograd.gradients() just before it does.");
  }
}

std::optional<Finding> find_scaled_lr(const Step& step) {
  const std::optional<double> factor = step.plain.records.front().lr_factor;
  if (!factor) return std::nullopt;
  Finding finding = finding_of({Code::LrScaled, step.index},
                               "the learning rate is {} times one process's, so the script scales it by the number of "
                               "processes. If that is meant, add --accept lr-scaled.",
                               significant(*factor));
  finding.warning = step.script.accepts(Code::LrScaled);
  return finding;
}

}  // namespace isograd::judge::script
