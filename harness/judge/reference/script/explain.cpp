// Why a script's gradients differ from one process's.

#include "harness/judge/reference/script/checks.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge::script {
namespace {

std::optional<Finding> explain_discards(const Step& step) {
  std::vector<int> ranks;
  std::string counts;
  for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
    const std::vector<Pass>& passes = step.parallel.records[rank].passes;
    const auto lost = std::ranges::count(passes, true, &Pass::discarded);
    if (lost == 0) continue;
    ranks.push_back(rank);
    counts = fmt::format("{} of {}", lost, passes.size());
  }
  if (ranks.empty()) return std::nullopt;
  return finding_of({Code::PartialBatch, step.index, ranks},
                    "zero_grad() throws away the gradients of {} micro-batches at step {}, on {}. Call it "
                    "once a step, outside the accumulation loop.",
                    counts, step.index, numbered("rank", ranks));
}

std::map<uint64_t, double> weights_of_samples(const RunStep& plain) {
  std::map<uint64_t, double> weights;
  for (const Pass* pass : feeding_passes(plain, 0)) {
    const Digests& digests = pass->inputs.front().views.front();
    for (size_t i = 0; i < std::min(digests.size(), pass->weights.size()); ++i) weights[digests[i]] = pass->weights[i];
  }
  return weights;
}

/// Backward starts from each sample's weight in the loss, which a sound run changes by one factor for all of them.
std::optional<Finding> explain_weights(const Step& step) {
  std::map<uint64_t, double> right = weights_of_samples(step.plain);
  std::multimap<double, int> factors;
  for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
    for (const Pass* pass : feeding_passes(step.parallel, rank)) {
      const Digests& digests = pass->inputs.front().views.front();
      std::vector<double> ratios;
      for (size_t i = 0; i < std::min(digests.size(), pass->weights.size()); ++i) {
        if (right[digests[i]] > 0 && std::isfinite(pass->weights[i]))
          ratios.push_back(pass->weights[i] / right[digests[i]]);
      }
      if (ratios.empty()) continue;
      if (!near(quantile(ratios, 0.25), quantile(ratios, 0.75))) return std::nullopt;
      factors.emplace(median(ratios), rank);
    }
  }
  if (factors.empty() || step.script.imitates(Code::LossWeighting)) return std::nullopt;
  const auto [least, light] = *factors.begin();
  const auto [most, heavy] = *factors.rbegin();
  if (most <= least * (1 + std::max(1e-4, step.script.working_eps()))) return std::nullopt;
  return finding_of(
      {Code::LossWeighting, step.index,
       light == heavy ? std::vector{heavy} : std::vector{std::min(light, heavy), std::max(light, heavy)}},
      "the samples do not weigh in the loss as they do in one process at step {}: those of {} weigh {} "
      "times as much as those of {}. That is probably a mean of means over pieces of unequal size. Divide "
      "the summed loss by the global batch's count instead.",
      step.index, light == heavy ? fmt::format("one micro-batch on rank {}", heavy) : fmt::format("rank {}", heavy),
      fixed(most / least, 4), light == heavy ? "another" : fmt::format("rank {}", light));
}

std::optional<Finding> explain_fading(const Step& step) {
  for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
    const std::optional<double> faded = step.parallel.records[rank].faded;
    if (!faded || step.plain.records.front().faded || std::abs(*faded - std::round(*faded)) > 1e-2) continue;
    return finding_of(
        {Code::AccumulationRescaled, step.index, {rank}},
        "between two backward passes of step {}, the gradients that are stored so far are divided by {}, so "
        "the earlier micro-batches fade. Each call of a pipeline schedule probably divides all of them by "
        "its micro-batch count. Pass scale_grads=False, and divide the loss instead.",
        step.index, fixed(*faded, 0));
  }
  return std::nullopt;
}

/// Under a sharded optimizer only one rank has each gradient, so no copies show that.
std::optional<Finding> explain_silence(const Step& step) {
  std::vector<int> ranks;
  for (const trace::Manifest& manifest : step.parallel.pieces.manifests()) {
    if (!manifest.traffic) return std::nullopt;
    // A count, a loss or a norm is no gradient, and updated weights travel by the other two.
    for (const auto& [key, bytes] : manifest.traffic->payloads) {
      if (bytes > 64 && !key.ends_with("/broadcast") && !key.ends_with("/all_gather")) return std::nullopt;
    }
    if (!feeding_passes(step.parallel, manifest.rank).empty()) ranks.push_back(manifest.rank);
  }
  if (ranks.size() < 2 || step.script.run.world_size > std::ssize(std::set(step.readers.begin(), step.readers.end())))
    return std::nullopt;
  return finding_of({Code::PartialBatch, step.index, ranks},
                    "{} reduce no gradient at step {}, so each is that of one rank's samples alone. Forward probably "
                    "bypasses the wrapper, or backward always runs under no_sync().",
                    numbered("rank", ranks), step.index);
}

/// Whether a rank's samples weigh as much in one process that has no others, so that the loss knows nothing of ranks.
bool ignores_ranks(const Step& step) {
  const RunStep own = step.script.alone("own-batch", step.script.run.at);
  const RunStep parallel = step.script.parallel(step.script.run.at);
  for (const Pass* pass : feeding_passes(own, 0)) {
    for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
      for (const Pass* theirs : feeding_passes(parallel, rank)) {
        if (pass->weights.empty() || theirs->weights.empty() ||
            pass->inputs.front().views.front() != theirs->inputs.front().views.front())
          continue;
        return near(mean(pass->weights), mean(theirs->weights));
      }
    }
  }
  return true;
}

double factor_of(const Step& step, const Names& names) {
  double along = 0;
  double squares = 0;
  for (const std::string& name : names) {
    const at::Tensor right = step.plain.tensor(trace::gradient_kind, name);
    along += inner_product(step.parallel.tensor(trace::gradient_kind, name), right);
    squares += inner_product(right, right);
  }
  return along / squares;
}

std::optional<Finding> explain_told_batch(const Step& step, const Finding& /*general*/, double factor) {
  if (!step.script.has_rerun("own-batch", step.script.run.at) || !step.partitioning().degree_named(1 / factor) ||
      !ignores_ranks(step))
    return std::nullopt;
  return not_comparable(
      step,
      fmt::format("on the ranks' joined batch, one process gets {} times their gradients. So the loss is a sum, or is "
                  "divided by a batch size that the script was told. Give the one-process run the global batch size "
                  "with --baseline-args.",
                  fixed(1 / factor, 0)));
}

/// A scale that is all in the factors by which the runs clipped by hand.
std::optional<Finding> explain_hand_clipping(const Step& step, const Finding& /*general*/, double factor) {
  const std::optional<double> theirs = step.parallel.records.front().factor_by_hand;
  const std::optional<double> own = step.plain.records.front().factor_by_hand;
  if (!theirs && !own) return std::nullopt;
  const double ratio = theirs.value_or(1) / own.value_or(1);
  if (!(std::abs(ratio - factor) < std::abs(factor - 1) / 10)) return std::nullopt;
  return finding_of(
      {Code::ClipNorm, step.index},
      "the gradients are right until the script clips them by hand at step {}: the ranks multiply them by "
      "{}, and one process by {}. So the ranks' norm is not the whole gradient's. Sum the squares over the "
      "ranks that hold different parameters, count each copy once, and then take the root.",
      step.index, significant(theirs.value_or(1), 6), significant(own.value_or(1), 6));
}

/// Ranks that all read data, and share some parameters but not others, are no pipeline.
std::optional<Finding> explain_experts(const Step& step, const Finding& general, double factor) {
  const auto holders = [&](const std::string& name) {
    std::set<int> ranks;
    add_holders(ranks, step.parallel.pieces, parameter_key(name));
    return ranks.size();
  };
  for (int rank = 0; rank < std::ssize(step.readers); ++rank) {
    if (feeding_passes(step.parallel, rank).empty()) return std::nullopt;
  }
  const Names all = step.parallel.names(trace::parameter_kind);
  const size_t most = holders(std::ranges::max(all, {}, holders));
  if (step.parallel.records.front().degrees.contains("fsdp") ||
      !std::ranges::all_of(general.tensors, [&](const std::string& name) { return holders(name) < most; }))
    return std::nullopt;
  const std::optional<std::string> degree = step.partitioning().degree_named(factor);
  if (!degree) return std::nullopt;
  return finding_of(
      {Code::GradientScale, step.index, {}, general.tensors},
      "the {} that only some ranks hold, as experts are ({}), have {} times the reference's gradients at "
      "step {}, and the others are right. {} is {}: they get every rank's tokens, but miss the average that "
      "the others get in their all-reduce. Divide them by it too.",
      count_of(std::ssize(general.tensors), "parameter"), printable(some_of(general.tensors)), fixed(factor, 3),
      step.index, fixed(factor, 0), *degree);
}

}  // namespace

std::vector<Hypothesis> hypotheses_of(const Step& step, const Names& names) {
  const std::vector<std::tuple<std::string, Code, std::string>> known = {
      {"last-pass", Code::PartialBatch,
       "each rank's last micro-batch alone. Accumulation probably overwrites instead of adding"},
      {"first-pass", Code::PartialBatch, "each rank's first micro-batch alone. Later ones are probably never added"},
      {"first-rank", Code::PartialBatch,
       "the first rank's samples alone. The reduction probably copies instead of summing"},
      {"last-rank", Code::PartialBatch,
       "the last rank's samples alone. The reduction probably copies instead of summing"},
      {"by-rank", Code::CoupledSamples,
       "each rank's batch taken alone, averaged, and not those of the joined batch. So a sample's loss depends on the "
       "others in its batch, as with in-batch negatives or a Dice loss, and the training on the number of processes. "
       "Gather what is shared over the ranks, or add --accept coupled-samples"}};
  std::vector<Hypothesis> hypotheses;
  for (const auto& [rerun, code, message] : known) {
    if (!step.script.has_rerun(rerun, step.index) || step.script.imitates(Code::CoupledSamples)) continue;
    const auto run = std::make_shared<RunStep>(step.script.alone(rerun, step.index));
    Hypothesis& hypothesis = hypotheses.emplace_back(
        code, message, [run, &names](const Visit& visit) { read_gradients({run.get()}, names, visit); });
    if (step.script.header.version == 1) continue;
    Fit& whole = hypothesis.fit.emplace();
    for (const std::string& name : names) {
      const std::vector<Fit> parts = run->summaries<Fit>(trace::gradient_kind, name);
      for (const Fit& part : parts) whole.add(part);
      if (parts.empty()) whole.add({0, 0, l2(step.parallel.tensor(trace::gradient_kind, name))});
    }
  }
  return hypotheses;
}

Finding explain_mismatch(const Step& step, const Samples& samples, Finding general) {
  if (samples.relation == Samples::Relation::Other) return samples.finding;
  // These reproduce the parallel run's numbers, so nothing else was different.
  if (general.code != Code::GradientMismatch && general.code != Code::GradientScale) return general;
  if (general.code == Code::GradientScale && step.plain.records.front().clips != step.parallel.records.front().clips)
    general.message += " Only one of the two runs was seen to clip its gradients.";
  if (const Replay& replay = step.plain.records.front().replay; replay.fed && !replay.has_labels) {
    return not_comparable(
        step,
        "one process was given the ranks' inputs, but its loss has labels or counts of its own. Read the data with a "
        "DataLoader, or make each step's global batch independent of the number of processes.");
  }
  if (general.code == Code::GradientScale) {
    const double factor = factor_of(step, general.tensors);
    for (const auto explain : {explain_told_batch, explain_hand_clipping, explain_experts}) {
      if (std::optional<Finding> finding = explain(step, general, factor)) return *finding;
    }
    if (general.tensors.size() > 1) return explain_weights(step).value_or(general);
  }
  if (samples.relation == Samples::Relation::Unseeded)
    return not_comparable(
        step, "the model's inputs depend on parameters, so they cannot be paired. Name the data with isograd.samples.");
  if (step.any(&Record::random)) {
    return not_comparable(step,
                          "the forward pass draws random numbers, and a sample gets other ones on another rank. Switch "
                          "that noise off, or draw it for the global batch and pass each rank its part.");
  }
  if (samples.differing_input) {
    return not_comparable(
        step,
        fmt::format("the model's {} is not the same in both runs. Make it independent of the number of processes.",
                    printable(*samples.differing_input)));
  }
  const Names& norms = step.parallel.records.front().batchnorms;
  if (!norms.empty() && !samples.same_passes && !step.script.accepts(Code::BatchNorm) &&
      !step.script.imitates(Code::BatchNorm)) {
    return finding_of({Code::BatchNorm, step.index},
                      "the gradients differ from one process's at step {}, and BatchNorm ({}) takes its "
                      "statistics from each rank's own samples, so the model depends on the number of "
                      "processes. Use SyncBatchNorm, or add --accept batchnorm.",
                      step.index, printable(some_of(norms)));
  }
  for (const auto explain :
       {explain_buffers, explain_forward, explain_discards, explain_fading, explain_weights, explain_silence}) {
    if (const std::optional<Finding> finding = explain(step)) return *finding;
  }
  if (general.code == Code::GradientMismatch) general.message += where_backward_parts(step, general.tensors);
  return general;
}

}  // namespace isograd::judge::script
