// What a script's ranks did beside their arithmetic.

#include "harness/bench/device_use.hpp"
#include "harness/bench/summary.hpp"
#include "harness/judge/checks/checks.hpp"
#include "harness/judge/reference/script/checks.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge::script {
namespace {

std::optional<Finding> find_idle(const Step& step) {
  std::vector<int> idle;
  for (const trace::Manifest& manifest : step.parallel.pieces.manifests()) {
    if (manifest.pieces.empty() || manifest.tokens == 0) idle.push_back(manifest.rank);
  }
  if (idle.empty()) return std::nullopt;
  return finding_of({Code::IdleRanks, step.index, idle},
                    "{} of {} trained on nothing at step {}, so the parallel setting probably has no effect there.",
                    numbered("rank", idle), step.readers.size(), step.index);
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
      finding = finding_of(
          {Code::ExcessTraffic, step.index},
          "the gradients are all-reduced after each of {} micro-batches at step {}: {}, where {} would do. The "
          "numbers are right. Run all but the last micro-batch under no_sync(), or add --accept excess-traffic.",
          calls, step.index, format_bytes(moved), format_bytes(held));
    }
    finding->ranks.push_back(manifest.rank);
  }
  return finding;
}

}  // namespace

void check_ranks(const Step& step, const Samples& samples, Ledger& ledger) {
  std::optional<Finding> finding = find_idle(step);
  if (!finding && samples.relation == Samples::Relation::Repeated && !step.script.accepts(Code::RepeatedSamples))
    finding = samples.finding;
  if (const std::optional<std::string>& site = step.plain.records.front().replay.shared_noise;
      site && !finding && !step.script.accepts(Code::SharedNoise)) {
    finding =
        finding_of({Code::SharedNoise, step.index},
                   "all data-parallel ranks draw the same random numbers for their different samples, at {}. So a "
                   "step has less noise than its batch should. After the model is made, seed each rank "
                   "differently, as with seed + rank.",
                   printable(*site));
  }
  if (!finding && !step.script.header.shares_devices)
    finding = find_shared_device(step.parallel.pieces.manifests(), step.index);
  if (finding) {
    ledger.reject("participation", *finding);
    return;
  }
  ledger.score("participation", 0);
  if (step.script.accepts(Code::ExcessTraffic)) {
    ledger.note("traffic", "it was accepted as it is");
  } else if (!step.parallel.pieces.manifests().front().traffic) {
    ledger.note("traffic", "the trace has no payload counts");
  } else if (const std::optional<Finding> excess = find_excess(step)) {
    ledger.reject("traffic", *excess);
  } else {
    ledger.score("traffic", 0);
  }
}

void describe_ranks(const RunStep& parallel, Verdict& verdict) {
  for (const trace::Manifest& manifest : parallel.pieces.manifests()) verdict.ranks.push_back(describe_rank(manifest));
}

double count_samples(const Step& step) {
  size_t samples = 0;
  for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
    if (step.readers[rank] != rank) continue;
    for (const Pass* pass : feeding_passes(step.parallel, rank)) samples += pass->inputs.front().views.front().size();
  }
  return static_cast<double>(samples);
}

void add_figures(const Script& script, const std::vector<double>& samples, Verdict& verdict) {
  if (verdict.ranks.empty()) return verdict.metrics.explain_gaps("the ranks' steps could not be read");
  if (!samples.empty() && mean(samples) > 0) verdict.metrics.samples_per_step = mean(samples);
  std::vector<Round> rounds = {Round(script.folder, script.run.world_size)};
  if (rounds.front().steps.empty() && fs::exists(telemetry_path(script.folder))) add_device_use(rounds, verdict);
  summarise_script(rounds, script.header.goes_by_cpu_time(), verdict);
}

}  // namespace isograd::judge::script
