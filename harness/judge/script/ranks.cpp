// What a script's ranks did beside their arithmetic.

#include "harness/bench/summary.hpp"
#include "harness/judge/checks.hpp"
#include "harness/judge/script/checks.hpp"

namespace isograd::judge::script {
namespace {

std::optional<Finding> find_idle(const Step& step) {
  std::vector<int> idle;
  for (const trace::Manifest& manifest : step.parallel.pieces.manifests()) {
    if (manifest.pieces.empty() || manifest.tokens == 0) idle.push_back(manifest.rank);
  }
  if (idle.empty()) return std::nullopt;
  return Finding{"idle-ranks",
                 cat(numbered("rank", idle), " of ", step.readers.size(), " trained on nothing at step ", step.index,
                     ", so the parallel setting probably has no effect there."),
                 idle,
                 {},
                 step.index};
}

/// Whole gradients that are all-reduced once for each backward pass. A sharded optimizer may do so to save memory.
std::optional<Finding> find_excess(const Step& step) {
  std::optional<Finding> finding;
  for (const trace::Manifest& manifest : step.parallel.pieces.manifests()) {
    const int calls = step.parallel.records[manifest.rank].backward_calls;
    double held = 0;
    bool whole = true;
    for (const trace::Piece& piece : manifest.pieces) {
      whole = whole && piece.region.range.size() == elements(piece.shape);
      if (piece.kind != trace::parameter_kind || !step.parallel.has(trace::gradient_kind, piece.name)) continue;
      held +=
          static_cast<double>(piece.region.range.size() * c10::elementSize(step.parallel.pieces.dtype(piece.key())));
    }
    double moved = 0;
    for (const auto& [key, bytes] : manifest.traffic.value_or(trace::Traffic{}).payloads)
      moved += key.ends_with("/all_reduce") ? static_cast<double>(bytes) : 0;
    if (calls < 2 || !whole || !near(moved, held * calls)) continue;
    if (!finding) {
      finding = Finding{.code = "excess-traffic",
                        .message = cat("the gradients are all-reduced after each of ", calls, " micro-batches at step ",
                                       step.index, ": ", format_bytes(moved), ", where ", format_bytes(held),
                                       " would do. The numbers are right. Run all but the last micro-batch under "
                                       "no_sync(), or add --accept excess-traffic."),
                        .step = step.index};
    }
    finding->ranks.push_back(manifest.rank);
  }
  return finding;
}

}  // namespace

void check_ranks(const Step& step, const Samples& samples, Ledger& ledger) {
  std::optional<Finding> finding = find_idle(step);
  if (!finding && samples.relation == Samples::Relation::Repeated && !step.script.accepts("repeated-samples"))
    finding = samples.finding;
  if (!finding && !step.script.header.shares_devices)
    finding = find_shared_device(step.parallel.pieces.manifests(), step.index);
  if (finding) {
    ledger.reject("participation", *finding);
    return;
  }
  ledger.score("participation", 0);
  if (step.script.accepts("excess-traffic")) {
    ledger.note("traffic", "it was accepted as it is");
  } else if (const std::optional<Finding> excess = find_excess(step)) {
    ledger.reject("traffic", *excess);
  } else {
    ledger.score("traffic", 0);
  }
}

void describe_ranks(const RunStep& parallel, Verdict& verdict) {
  for (const trace::Manifest& manifest : parallel.pieces.manifests()) {
    verdict.ranks.emplace_back(describe_rank(manifest)).explain_gaps("a script is judged, not measured");
  }
}

}  // namespace isograd::judge::script
