#include "harness/bench/device_use.hpp"

#include <numeric>
#include <set>

namespace isograd {
namespace {

using Figure = std::optional<double> GpuReading::*;
using Series = std::vector<std::pair<double, double>>;  ///< Time and value.

/// NVML averages power and utilisation over up to a second, and its energy counter moves about ten times in one.
constexpr double shortest_window = 1;
constexpr const char* too_short =
    "the timed steps took too little time for the device's counters; use isograd bench, or raise timed_steps";

constexpr const char* too_few = "the script's steps took too little time for the device's counters; raise --steps";

bool is_from(const Sample& sample, const std::string& host) {
  return sample.host.empty() || host.empty() || sample.host == host;
}

/// One host's samples of one round's timed steps. Each host has a clock of its own.
class Window {
 public:
  Window(const Round& round, const std::string& host) : round_(round), host_(host) {
    // A script's steps have no times. A host's first sample is from before it starts, and the others are from its
    // steps.
    int seen = 0;
    for (const Sample& sample : round.telemetry.samples) {
      if (!round.steps.empty() || !is_from(sample, host) || seen++ == 0) continue;
      begin_ = std::min(begin_, sample.time);
      end_ = sample.time;
    }
    for (const Manifests& manifests : round.steps) {
      for (const trace::Manifest& manifest : manifests) {
        if (manifest.host != host || !manifest.timing || !manifest.timing->started_at) continue;
        begin_ = std::min(begin_, *manifest.timing->started_at);
        end_ = std::max(end_, *manifest.timing->started_at + manifest.timing->step_seconds);
      }
    }
  }

  /// With `settled`, without the readings that still average over the time before.
  Series of_gpu(const std::string& uuid, Figure figure, const char* key, bool settled, std::string& why) const {
    return collect(settled, why, [&](const Sample& sample, std::string& reason) -> std::optional<double> {
      const auto gpu = std::ranges::find(sample.gpus, uuid, &GpuReading::uuid);
      if (gpu == sample.gpus.end()) {
        reason = sample.missing.contains("gpus") ? sample.missing.at("gpus") : "NVML does not know " + uuid;
        return std::nullopt;
      }
      if (gpu->missing.contains(key)) reason = gpu->missing.at(key);
      return (*gpu).*figure;
    });
  }

  Series of_cpu(std::string& why) const {
    return collect(false, why, [](const Sample& sample, std::string& reason) {
      if (sample.missing.contains("cpu_joules")) reason = sample.missing.at("cpu_joules");
      return sample.cpu_joules;
    });
  }

 private:
  template <class Read>
  Series collect(bool settled, std::string& why, Read read) const {
    why = round_.steps.empty() ? too_few : too_short;
    if (round_.telemetry.samples.empty()) why = "the devices were not sampled";
    Series series;
    for (const Sample& sample : round_.telemetry.samples) {
      if (!is_from(sample, host_)) continue;
      const std::optional<double> value = read(sample, why);
      if (value && sample.time >= begin_ + (settled ? shortest_window : 0) && sample.time <= end_)
        series.emplace_back(sample.time, *value);
    }
    return series;
  }

  const Round& round_;
  const std::string& host_;
  double begin_ = INFINITY;
  double end_ = 0;
};

double mean(const Series& series) {
  double sum = 0;
  for (const auto& [time, value] : series) sum += value;
  return sum / static_cast<double>(series.size());
}

/// Watts, from a counter of joules.
std::optional<double> rate(const Series& counter) {
  if (counter.empty() || counter.back().first - counter.front().first < shortest_window) return std::nullopt;
  return (counter.back().second - counter.front().second) / (counter.back().first - counter.front().first);
}

std::optional<double> gpu_watts(const Window& window, const std::string& uuid, std::string& why) {
  if (const auto watts = rate(window.of_gpu(uuid, &GpuReading::joules, "joules", false, why))) return watts;
  const Series power = window.of_gpu(uuid, &GpuReading::watts, "watts", true, why);
  return power.empty() ? std::nullopt : std::optional(mean(power));
}

/// The mean over the rounds that have the figure.
template <class Read>
std::optional<double> over_rounds(const std::vector<Round>& rounds, const std::string& host, Read read) {
  Series values;
  for (const Round& round : rounds) {
    if (const std::optional<double> value = read(Window(round, host))) values.emplace_back(0, *value);
  }
  return values.empty() ? std::nullopt : std::optional(mean(values));
}

void add_readings(const std::vector<Round>& rounds, const std::string& uuid, RankResult& rank) {
  std::string why;
  const auto set = [&](const char* key, std::optional<double>& figure, std::optional<double> value) {
    figure = value;
    if (!value) rank.unmeasured[key] = why;
  };
  const auto average = [&](Figure figure, const char* key, bool settled) {
    return over_rounds(rounds, rank.host, [&](const Window& window) {
      const Series series = window.of_gpu(uuid, figure, key, settled, why);
      return series.empty() ? std::nullopt : std::optional(mean(series));
    });
  };
  const auto& reported = rounds.back().own_utilisation;
  const std::optional<double> own = reported.empty() ? std::nullopt : reported.at(rank.rank);
  set("device_utilisation", rank.device_utilisation,
      own ? own : average(&GpuReading::utilisation, "utilisation", true));
  set("device_memory_bytes", rank.device_memory_bytes, average(&GpuReading::memory_bytes, "memory_bytes", false));
  set("power_limit_watts", rank.power_limit_watts, average(&GpuReading::limit_watts, "limit_watts", false));
  set("throttled_share", rank.throttled_share, average(&GpuReading::throttled, "throttled", false));
  set("power_watts", rank.power_watts,
      over_rounds(rounds, rank.host, [&](const Window& window) { return gpu_watts(window, uuid, why); }));
}

std::optional<double> cpu_watts(const std::vector<Round>& rounds, const std::vector<RankResult>& ranks,
                                std::string& why) {
  std::set<std::string> hosts;
  double sum = 0;
  for (const RankResult& rank : ranks) {
    if (!hosts.insert(rank.host).second) continue;
    const auto watts = over_rounds(rounds, rank.host, [&](const Window& window) { return rate(window.of_cpu(why)); });
    if (!watts) return std::nullopt;
    sum += *watts;
  }
  return sum;
}

/// A process with a context on another rank's GPU takes memory there, and per-process figures would count it twice.
void warn_of_stray_contexts(const Telemetry& telemetry, const std::set<std::string>& uuids, Verdict& verdict) {
  if (telemetry.samples.empty() || telemetry.pids.size() < 2) return;
  std::vector<int> spread;
  for (int rank = 0; rank < std::min(std::ssize(telemetry.pids), std::ssize(verdict.ranks)); ++rank) {
    const auto holds = [&](const GpuReading& gpu) {
      return uuids.contains(gpu.uuid) && std::ranges::count(gpu.processes, telemetry.pids[rank], &GpuProcess::pid) > 0;
    };
    const auto last = std::find_if(telemetry.samples.rbegin(), telemetry.samples.rend(),
                                   [&](const Sample& sample) { return is_from(sample, verdict.ranks[rank].host); });
    if (last != telemetry.samples.rend() && std::ranges::count_if(last->gpus, holds) > 1) spread.push_back(rank);
  }
  if (spread.empty() || verdict.find(Code::ProcessOnSeveralGpus) != nullptr) return;
  verdict.findings.push_back(
      finding_of({Code::ProcessOnSeveralGpus, {}, spread},
                 "{} had a context on several of the job's GPUs, so one process accounts for more than "
                 "its own. The energy counts each GPU once all the same.",
                 numbered("rank", spread)));
}

}  // namespace

void add_device_use(const std::vector<Round>& rounds, Verdict& verdict) {
  const Telemetry& telemetry = rounds.back().telemetry;
  std::set<std::string> uuids;
  std::optional<double> watts = 0;
  std::string why;
  for (RankResult& rank : verdict.ranks) {
    const Strings& assumed = telemetry.assumed_gpus;
    if (!rank.device_uuid && !assumed.empty())
      rank.device_uuid = assumed[static_cast<size_t>(rank.rank) % assumed.size()];
    if (!rank.device_uuid) {
      for (const char* key : {"device_memory_bytes", "power_watts", "power_limit_watts", "throttled_share"})
        rank.unmeasured[key] = "the rank is on no GPU";
      continue;
    }
    const std::string uuid = *rank.device_uuid;
    add_readings(rounds, uuid, rank);
    if (!uuids.insert(uuid).second) continue;
    if (!rank.power_watts) why = rank.unmeasured["power_watts"];
    watts = watts && rank.power_watts ? std::optional(*watts + *rank.power_watts) : std::nullopt;
  }
  if (uuids.empty()) watts = cpu_watts(rounds, verdict.ranks, why);
  warn_of_stray_contexts(telemetry, uuids, verdict);
  Metrics& metrics = verdict.metrics;
  if (watts && metrics.step_seconds) metrics.energy_joules = *watts * metrics.step_seconds->median;
  if (!watts) metrics.unmeasured["energy_joules"] = metrics.unmeasured["joules_per_token"] = why;
}

}  // namespace isograd
