// What must hold in any correct job, and needs no second run. The one-process run shares such a mistake.

#include "harness/judge/diagnosis/alone.hpp"
#include "harness/judge/reference/script/checks.hpp"

namespace isograd::judge::script {
namespace {

/// The first rank's value, and all ranks that have one.
template <class Fact>
auto seen_on(const RunStep& run, Fact fact) {
  std::pair<std::decay_t<decltype(*fact(run.records.front()))>, std::vector<int>> seen;
  for (int rank = static_cast<int>(run.records.size()); rank-- > 0;) {
    const auto& value = fact(run.records[rank]);
    if (!value) continue;
    seen.first = *value;
    seen.second.insert(seen.second.begin(), rank);
  }
  return seen;
}

}  // namespace

bool check_alone(const RunStep& run, int step, Ledger& ledger) {
  if (const auto [name, ranks] = seen_on(run, std::mem_fn(&Record::unused_by_model)); !ranks.empty())
    return ledger.reject("update", stale_optimizer(step, ranks, name));
  if (const auto [scale, ranks] = seen_on(run, std::mem_fn(&Record::clipped_at_scale)); !ranks.empty())
    return ledger.reject("grad_norm", clipped_before_unscaling(step, ranks, scale));
  if (const auto [module, ranks] = seen_on(run, [](const Record& record) { return record.replay.redrawn; });
      !ranks.empty())
    return ledger.reject("gradients", masks_redrawn(step, ranks, module));
  return true;
}

std::optional<Finding> find_non_finite(const Evidence& evidence) {
  Names names;
  std::set<int> ranks;
  for (const std::string& name : evidence.names) {
    const at::Tensor wrong = evidence.gradient(name, {0, elements(evidence.shape(name))}).isfinite().logical_not();
    if (wrong.any().item<bool>()) names.push_back(name);
    add_holders(ranks, evidence.pieces, evidence.key(name), wrong);
  }
  if (names.empty()) return std::nullopt;
  return finding_of(
      {Code::NonFinite, evidence.step, listed(ranks), names},
      "{} of {} gradients hold NaN or infinity at step {} ({}), and the optimizer gets them. One process "
      "has them too, so look in the loss or the data: torch.autograd.detect_anomaly() names the operation.",
      names.size(), evidence.names.size(), evidence.step, printable(some_of(names)));
}

}  // namespace isograd::judge::script
