#include "harness/bench/summary.hpp"

#include <cmath>

#include "harness/bench/device_use.hpp"
#include "harness/plan/cost.hpp"
#include "harness/support/statistics.hpp"

namespace isograd {
namespace {

constexpr const char* no_timed_pass = "the case has no timed pass (timed_steps is 0)";

using Steps = std::vector<const Manifests*>;

Steps steps_of(const std::vector<Round>& rounds) {
  Steps steps;
  for (const Round& round : rounds) {
    for (const Manifests& manifests : round.steps) steps.push_back(&manifests);
  }
  return steps;
}

void add_times(const Steps& steps, bool by_cpu_time, bool may_have_bubbles, RankResult& rank) {
  trace::Timing total{.bubble_seconds = 0};
  double elapsed = 0;
  for (const Manifests* manifests : steps) {
    const std::optional<trace::Timing>& timing = (*manifests)[rank.rank].timing;
    if (!timing) return;
    elapsed += slowest(*manifests);
    total.step_seconds += timing->step_seconds;
    total.wait_seconds += timing->wait_seconds;
    total.cpu_seconds += timing->cpu_seconds;
    total.bubble_seconds =
        total.bubble_seconds.value_or(0) + timing->bubble_seconds.value_or(may_have_bubbles ? NAN : 0);
  }
  rank.device_utilisation = std::min(1.0, total.cpu_seconds / elapsed);
  const auto count = static_cast<double>(steps.size());
  const double bubble = total.bubble_seconds.value_or(0);
  if (std::isnan(total.wait_seconds)) {
    for (const char* key :
         {"wait_seconds", "compute_seconds", "compute_share", "wait_share", "bubble_seconds", "exposed_seconds"})
      rank.unmeasured[key] = "the engine cannot tell its waits from its work on this device";
    return;
  }
  rank.wait_seconds = total.wait_seconds / count;
  rank.compute_seconds = total.work_seconds(by_cpu_time) / count;
  rank.compute_share = total.compute_seconds() / elapsed;
  rank.wait_share = total.wait_seconds / elapsed;
  if (std::isnan(bubble)) {
    for (const char* key : {"bubble_seconds", "exposed_seconds"})
      rank.unmeasured[key] = "the engine cannot tell the pipeline's waits from the others";
    return;
  }
  rank.bubble_seconds = bubble / count;
  rank.exposed_seconds = std::max(0.0, total.wait_seconds - bubble) / count;
}

void add_peaks(const Steps& steps, RankResult& rank) {
  for (const Manifests* manifests : steps) {
    const std::optional<trace::Memory>& memory = (*manifests)[rank.rank].memory;
    if (!memory) continue;
    rank.peak_memory_bytes = std::max(rank.peak_memory_bytes.value_or(0), memory->peak_bytes);
    rank.reserved_memory_bytes = std::max(rank.reserved_memory_bytes, memory->reserved_bytes);
  }
}

RankResult summarise_rank(const Measured& measured, const Steps& steps, int index) {
  const trace::Manifest& last = (*steps.back())[index];
  RankResult rank = describe_rank(last);
  if (last.memory) {
    rank.resting_memory_bytes = last.memory->live_bytes;
    rank.parameter_bytes = last.memory->parameter_bytes;
    rank.gradient_bytes = last.memory->gradient_bytes;
    rank.optimizer_bytes = last.memory->optimizer_bytes;
  }
  add_peaks(steps, rank);
  if (!rank.reserved_memory_bytes) {
    rank.unmeasured["reserved_memory_bytes"] =
        measured.on_cpu ? "a CPU rank has no caching allocator" : "the trace does not have it";
  }
  // An engine may leave its timed steps uncounted, where counting would slow them.
  if (!last.traffic && !measured.traced.empty()) {
    const RankResult counted = describe_rank(measured.traced[index]);
    rank.bytes_sent = counted.bytes_sent;
    rank.groups = counted.groups;
  }
  if (!measured.rounds.empty()) add_times(steps, measured.by_cpu_time, measured.c.layout.pp > 1, rank);
  if (!measured.on_cpu) rank.device_utilisation.reset();
  return rank;
}

PlannedRank planned_rank(const Case& c, const Schedule& schedule, const std::vector<double>& bubbles, int rank) {
  const RankPlan plan = plan_rank(c.workload, c.layout, schedule, rank);
  const PredictedMemory memory = predict_memory(c.workload, plan);
  const auto tokens = static_cast<double>(plan.step_tokens());
  return {memory.peak(),
          memory.parameters,
          memory.gradients,
          memory.optimizer,
          predict_traffic(c.workload, plan).bytes_sent,
          tokens * stage_flops_per_token(c.workload, c.layout, plan.stage) / c.layout.parts(Splits::Features),
          bubbles[plan.stage]};
}

/// The mean over the ranks, if each has the figure.
std::optional<double> mean_of(Verdict& verdict, std::optional<double> RankResult::* figure, const char* own_key,
                              const char* key) {
  double sum = 0;
  for (RankResult& rank : verdict.ranks) {
    if (!(rank.*figure)) verdict.metrics.unmeasured[key] = rank.unmeasured[own_key];
    sum += (rank.*figure).value_or(NAN);
  }
  return std::isnan(sum) ? std::nullopt : std::optional(sum / static_cast<double>(verdict.ranks.size()));
}

}  // namespace

RankResult describe_rank(const trace::Manifest& manifest) {
  RankResult rank;
  rank.rank = manifest.rank;
  rank.host = manifest.host;
  rank.device = manifest.device;
  rank.device_uuid = manifest.device_uuid;
  rank.tokens = manifest.tokens;
  if (manifest.traffic) {
    rank.bytes_sent = manifest.traffic->bytes_sent;
    rank.groups = manifest.traffic->groups;
  }
  return rank;
}

std::optional<StepSeconds> step_seconds(const std::vector<std::vector<double>>& rounds) {
  std::vector<double> all;
  std::vector<double> medians;
  for (const std::vector<double>& round : rounds) {
    if (round.empty()) return std::nullopt;
    append(all, round);
    medians.push_back(median(round));
  }
  if (all.empty()) return std::nullopt;
  StepSeconds step{median(all), {}, static_cast<int>(all.size())};
  if (all.size() > 1) step.spread = (quantile(all, 0.75) - quantile(all, 0.25)) / step.median;
  if (medians.size() < 2) return step;
  const auto count = static_cast<double>(medians.size());
  double squares = 0;
  for (const double own : medians) squares += (own - step.median) * (own - step.median);
  const double margin =
      student_quantile(0.975, static_cast<int>(medians.size()) - 1) * std::sqrt(squares / (count - 1) / count);
  step.interval = {std::max(0.0, step.median - margin), step.median + margin};
  step.round_medians = medians;
  return step;
}

void summarise_script(const std::vector<Round>& rounds, bool by_cpu_time, Verdict& verdict) {
  Metrics& metrics = verdict.metrics = {.samples_per_step = verdict.metrics.samples_per_step,
                                        .gradient_error = verdict.metrics.gradient_error};
  const Steps steps = steps_of(rounds);
  const char* gap =
      steps.empty() ? "the script made no steps to time after the judged ones" : "it is not measured for a script";
  metrics.step_seconds = step_seconds(seconds_of(rounds));
  if (metrics.step_seconds && metrics.samples_per_step)
    metrics.tokens_per_second = *metrics.samples_per_step / metrics.step_seconds->median;
  for (RankResult& rank : verdict.ranks) {
    if (steps.empty()) break;
    rank.peak_memory_bytes = rank.reserved_memory_bytes = std::nullopt;
    add_peaks(steps, rank);
    add_times(steps, by_cpu_time, /*may_have_bubbles=*/true, rank);
    if (rank.device != "cpu") rank.device_utilisation.reset();
    metrics.peak_memory_bytes = std::max(metrics.peak_memory_bytes, rank.peak_memory_bytes);
  }
  if (!steps.empty()) add_device_use(rounds, verdict);
  for (RankResult& rank : verdict.ranks) rank.explain_gaps(gap);
  metrics.device_utilisation =
      mean_of(verdict, &RankResult::device_utilisation, "device_utilisation", "device_utilisation");
  metrics.explain_gaps(gap);
}

void summarise(const Measured& measured, Verdict& verdict) {
  const Case& c = measured.c;
  const bool timed = !measured.rounds.empty();
  Metrics& metrics = verdict.metrics = {.gradient_error = verdict.metrics.gradient_error};
  const Steps steps = timed ? steps_of(measured.rounds) : Steps{&measured.traced};
  metrics.step_seconds = step_seconds(seconds_of(measured.rounds));
  metrics.unmeasured["samples_per_step"] = "only a script's samples are counted";
  const auto tokens = static_cast<double>(c.workload.batch * c.workload.seq_len);
  if (metrics.step_seconds) metrics.tokens_per_second = tokens / metrics.step_seconds->median;

  const Schedule schedule = make_schedule(c.layout);
  const std::vector<double> bubbles = predict_stage_bubbles(c.workload, c.layout, schedule);
  verdict.ranks.clear();
  for (int index = 0; index < c.layout.world_size(); ++index) {
    RankResult& rank = verdict.ranks.emplace_back(summarise_rank(measured, steps, index));
    if (c.engine->follows_plan) rank.planned = planned_rank(c, schedule, bubbles, index);
    if (!rank.planned) rank.unmeasured["planned"] = fmt::format("the plan is of the {} engine", engines().front().name);
    metrics.peak_memory_bytes = std::max(metrics.peak_memory_bytes, rank.peak_memory_bytes);
  }
  if (timed) add_device_use(measured.rounds, verdict);
  if (metrics.energy_joules) metrics.joules_per_token = *metrics.energy_joules / tokens;
  for (RankResult& rank : verdict.ranks) rank.explain_gaps(timed ? "the trace does not have it" : no_timed_pass);
  metrics.device_utilisation =
      mean_of(verdict, &RankResult::device_utilisation, "device_utilisation", "device_utilisation");
  if (const auto bubble = mean_of(verdict, &RankResult::bubble_seconds, "bubble_seconds", "bubble_share")) {
    double elapsed = 0;
    for (const Manifests* manifests : steps) elapsed += slowest(*manifests);
    metrics.bubble_share = *bubble * static_cast<double>(steps.size()) / elapsed;
  }
  for (const char* key : {"mfu", "scaling_efficiency", "share_of_limit"})
    metrics.unmeasured[key] = "only isograd bench gives it";
  if (!metrics.gradient_error) metrics.unmeasured["gradient_error"] = "a check failed before any gradient was compared";
  metrics.explain_gaps(timed ? "the trace does not have it" : no_timed_pass);
}

}  // namespace isograd
