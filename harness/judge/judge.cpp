#include "harness/judge/judge.hpp"

#include "harness/judge/checks/checks.hpp"
#include "harness/judge/checks/replicas.hpp"
#include "harness/judge/reference/model/reference.hpp"
#include "harness/judge/reference/script/reference.hpp"

namespace isograd::judge {
namespace {

/// Each phase of a step alone, with the copies of a tensor before its values.
bool judge_step(StepReference& reference, bool is_first, Replicas& replicas, Ledger& ledger) {
  const Evidence& evidence = reference.evidence();
  if (is_first && !replicas.check_first_parameters(evidence, ledger)) return false;
  if (!reference.check_parameters(ledger)) return false;
  if (reference.is_skipped())
    return reference.check_skip(ledger) && replicas.check_updated_parameters(reference, ledger);
  const Gaps gaps = reference.measure_gaps();
  const GradientTolerances tolerances(gaps, reference.rounding());
  if (!reference.check_forward(tolerances, ledger)) return false;
  if (!replicas.check_gradients(evidence, tolerances, ledger)) return false;
  if (!check_gradients(reference, gaps, tolerances, ledger)) return false;
  if (!check_clipping(reference, gaps, ledger)) return false;
  if (!replicas.check_updated_parameters(reference, ledger)) return false;
  return check_update(reference, gaps, ledger) && reference.check_ranks(ledger);
}

/// Stops at the first failure: it is the place of the fault, and the rest would be its consequences.
void judge_steps(Reference& reference, Ledger& ledger) {
  Replicas replicas;
  const int first = reference.first_step();
  for (int step = first; step < first + reference.steps() && !ledger.failed(); ++step) {
    try {
      const std::unique_ptr<StepReference> current = reference.open(step, ledger);
      if (!current || !judge_step(*current, step == first, replicas, ledger)) return;
    } catch (const trace::Damaged& error) {
      reject_damaged(error, step, ledger);
    }
  }
}

}  // namespace

Verdict judge_trace(const fs::path& folder, const Workplace& workplace) {
  const trace::Header header = trace::read_header(folder);
  const std::unique_ptr<Reference> reference =
      header.script ? script::make_reference(folder, header) : model::make_reference(folder, header, workplace);
  Ledger ledger = reference->begin();
  judge_steps(*reference, ledger);
  reference->end(ledger);
  return ledger.close();
}

}  // namespace isograd::judge
