#include "harness/judge/checks.hpp"
#include "harness/plan/cost.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge {
namespace {

constexpr const char* no_timed_pass = "the case has no timed pass (timed_steps is 0)";

using Steps = std::vector<std::vector<trace::Manifest>>;

/// 0 if no rank has a timing.
double slowest(const std::vector<trace::Manifest>& manifests) {
  double seconds = 0;
  for (const trace::Manifest& manifest : manifests)
    seconds = std::max(seconds, manifest.timing.value_or(trace::Timing{}).step_seconds);
  return seconds;
}

void add_times(const Subject& subject, const Steps& steps, RankResult& rank) {
  trace::Timing total;
  double elapsed = 0;
  for (const auto& manifests : steps) {
    const std::optional<trace::Timing>& timing = manifests[rank.rank].timing;
    if (!timing) return;
    elapsed += slowest(manifests);
    total.step_seconds += timing->step_seconds;
    total.wait_seconds += timing->wait_seconds;
    total.cpu_seconds += timing->cpu_seconds;
  }
  if (std::isnan(total.wait_seconds)) {
    for (const char* key : {"wait_seconds", "compute_seconds", "compute_share", "wait_share"})
      rank.unmeasured[key] = "the engine cannot tell its waits from its work on this device";
  } else {
    rank.wait_seconds = total.wait_seconds / static_cast<double>(steps.size());
    rank.compute_seconds = compute_seconds(total, goes_by_cpu_time(subject.header)) / static_cast<double>(steps.size());
    rank.compute_share = total.compute_seconds() / elapsed;
    rank.wait_share = total.wait_seconds / elapsed;
  }
  if (subject.header.device == "cpu") {
    rank.device_utilisation = std::min(1.0, total.cpu_seconds / elapsed);
    return;
  }
  const trace::TimedPass pass = trace::read_timed_pass(subject.folder, rank.rank);
  rank.device_utilisation = pass.gpu_utilisation;
  if (!pass.why_no_utilisation.empty()) rank.unmeasured["device_utilisation"] = pass.why_no_utilisation;
}

RankResult summarise_rank(const Subject& subject, const Steps& steps, const trace::Manifest& traced) {
  const int index = traced.rank;
  const trace::Manifest& last = steps.back()[index];
  RankResult rank;
  rank.rank = index;
  rank.host = last.host;
  rank.device = last.device;
  rank.device_uuid = last.device_uuid;
  rank.tokens = last.tokens;
  if (last.memory) {
    rank.resting_memory_bytes = last.memory->live_bytes;
    rank.parameter_bytes = last.memory->parameter_bytes;
    rank.gradient_bytes = last.memory->gradient_bytes;
    rank.optimizer_bytes = last.memory->optimizer_bytes;
  }
  for (const auto& manifests : steps) {
    if (const auto& memory = manifests[index].memory)
      rank.peak_memory_bytes = std::max(rank.peak_memory_bytes.value_or(0), memory->peak_bytes);
  }
  // An engine may leave its timed steps uncounted, where counting would slow them.
  if (const std::optional<trace::Traffic>& traffic = last.traffic ? last.traffic : traced.traffic) {
    rank.bytes_sent = traffic->bytes_sent;
    rank.groups = traffic->groups;
  }
  const bool timed = subject.c.timed_steps > 0;
  if (timed) add_times(subject, steps, rank);
  const Json figures = encode(rank);
  for (const auto& item : figures.items()) {
    if (!item.value().is_null() || item.key() == "planned" || item.key() == "device_uuid") continue;
    const bool is_bytes = item.key().find("bytes") != std::string::npos;
    rank.unmeasured.try_emplace(item.key(), timed || is_bytes ? "the trace does not have it" : no_timed_pass);
  }
  return rank;
}

PlannedRank planned_rank(const Case& c, const Schedule& schedule, int rank) {
  const RankPlan plan = plan_rank(c.workload, c.layout, schedule, rank);
  const PredictedMemory memory = predict_memory(c.workload, plan);
  return {memory.peak(), memory.parameters, memory.gradients, memory.optimizer,
          predict_traffic(c.workload, plan).bytes_sent};
}

void add_throughput(const Workload& workload, const Steps& steps, Metrics& metrics) {
  std::vector<double> seconds;
  for (const auto& manifests : steps) seconds.push_back(slowest(manifests));
  if (std::ranges::min(seconds) <= 0) return;
  StepSeconds step{median(seconds), {}, static_cast<int>(seconds.size())};
  if (seconds.size() > 1) step.spread = (quantile(seconds, 0.75) - quantile(seconds, 0.25)) / step.median;
  metrics.step_seconds = step;
  metrics.tokens_per_second = static_cast<double>(workload.batch * workload.seq_len) / step.median;
}

}  // namespace

void summarise_measurements(const Subject& subject, Verdict& verdict) {
  const Case& c = subject.c;
  Metrics& metrics = verdict.metrics;
  const std::vector<trace::Manifest> traced = subject.manifests(c.steps - 1);
  Steps steps = subject.timed_steps();
  if (steps.empty()) {
    steps.push_back(traced);
  } else {
    steps.erase(steps.begin(), steps.begin() + c.warmup_steps);
    add_throughput(c.workload, steps, metrics);
  }

  const Schedule schedule = make_schedule(c.layout);
  double utilisation = 0;
  for (int index = 0; index < c.layout.world_size(); ++index) {
    RankResult& rank = verdict.ranks.emplace_back(summarise_rank(subject, steps, traced[index]));
    if (subject.native) {
      rank.planned = planned_rank(c, schedule, index);
    } else {
      rank.unmeasured["planned"] = "the plan is of the native engine";
    }
    metrics.peak_memory_bytes = std::max(metrics.peak_memory_bytes, rank.peak_memory_bytes);
    utilisation += rank.device_utilisation.value_or(0) / c.layout.world_size();
    if (!rank.device_utilisation) metrics.unmeasured["device_utilisation"] = rank.unmeasured["device_utilisation"];
  }
  if (!metrics.unmeasured.contains("device_utilisation")) metrics.device_utilisation = utilisation;
  metrics.unmeasured["mfu"] = "the device's peak FLOP rate is not known";
  metrics.unmeasured["energy_joules"] = "isograd run does not read energy counters";
  if (!metrics.gradient_error) metrics.unmeasured["gradient_error"] = "a check failed before any gradient was compared";
  metrics.explain_gaps(c.timed_steps > 0 ? "the trace does not have it" : no_timed_pass);
}

}  // namespace isograd::judge
