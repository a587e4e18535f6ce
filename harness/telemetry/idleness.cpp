#include "harness/telemetry/idleness.hpp"

#include <cmath>
#include <set>

#include "harness/support/statistics.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

constexpr double least_work = 0.05;
constexpr size_t fewest_samples = 3;
constexpr const char* too_short = "the job worked for too few samples; let it run longer, or lower --interval";

std::optional<double> middle(const std::vector<double>& values) {
  return values.empty() ? std::nullopt : std::optional(median(values));
}

/// From the first to the last of `count` samples in which something works; all of them if nothing ever does.
template <class Works>
Range active_span(size_t count, Works works) {
  Range span{0, static_cast<int64_t>(count)};
  while (span.size() > 0 && !works(span.begin)) ++span.begin;
  while (span.size() > 0 && !works(span.end - 1)) --span.end;
  return span.size() > 0 ? span : Range{0, static_cast<int64_t>(count)};
}

/// A worker that takes turns with others, as a pipeline stage does, is mostly at zero and still no idler.
bool does_work(const std::vector<double>& busy, double least) { return quantile(busy, 0.75) >= least; }

void report(Idleness& result, const std::string& state, Code code, const std::string& said) {
  std::vector<int> numbers;
  for (const Worker& worker : result.workers) {
    if (worker.state == state) numbers.push_back(worker.number);
  }
  if (!numbers.empty())
    result.findings.push_back(
        finding_of({code, {}, numbers}, "{} of {} {}", numbered(result.noun, numbers), result.workers.size(), said));
}

/// By as much as a process's context takes.
bool has_grown(std::optional<double> memory_bytes, const GpuReading& before) {
  constexpr double least_context = 100e6;
  return memory_bytes.value_or(0) - before.memory_bytes.value_or(0) > least_context;
}

Worker describe_gpu(const GpuReading& before, const std::vector<const GpuReading*>& readings, int index) {
  const auto series = [&](std::optional<double> GpuReading::* figure) {
    std::vector<double> values;
    for (const GpuReading* reading : readings) {
      if (const std::optional<double>& value = reading->*figure) values.push_back(*value);
    }
    return values;
  };
  const std::vector<double> busy = series(&GpuReading::utilisation);
  Worker worker{index,
                before.uuid,
                "unknown",
                middle(busy),
                middle(series(&GpuReading::watts)),
                middle(series(&GpuReading::memory_bytes))};
  // In a container NVML's process ids are the host's, so the job's are known only by being new.
  std::map<int, size_t> seen;
  for (const GpuReading* reading : readings) {
    for (const GpuProcess& process : reading->processes)
      seen[process.pid] += 1 - std::ranges::count(before.processes, process.pid, &GpuProcess::pid);
  }
  for (const auto& [pid, count] : seen) {
    if (2 * count > readings.size()) worker.pids.push_back(pid);
  }
  const bool holds = !worker.pids.empty() || has_grown(worker.memory_bytes, before);
  if (!before.processes.empty() && worker.pids.empty()) {
    worker.state = "other job";
  } else if (!busy.empty()) {
    worker.state = does_work(busy, least_work) ? "working" : "idle";
    if (worker.state == "idle" && holds) worker.state = "holding";
  }
  return worker;
}

/// A kernel that spins in a collective reads as fully busy, but draws little more than an idle GPU.
void mark_waiting(std::vector<Worker>& workers, const Sample& before) {
  const auto load = [&](const Worker& worker) {
    const double limit = before.gpus.at(worker.number).limit_watts.value_or(0);
    return worker.watts && limit > 0 ? *worker.watts / limit : NAN;
  };
  double most = 0;
  for (const Worker& worker : workers) most = worker.state == "working" ? std::fmax(most, load(worker)) : most;
  for (Worker& worker : workers) {
    const bool low = load(worker) < 0.25 || (load(worker) < 0.4 && load(worker) < 0.6 * most);
    if (worker.state == "working" && worker.busy > 0.9 && low) worker.state = "waiting";
  }
}

/// The processes of one rank, or one process that has no children.
struct Crew {
  std::map<int64_t, double> busy;  ///< Cores, by sample.
  std::map<int64_t, double> memory;
  double memory_bytes = 0;
  std::set<int> pids;
  std::string name;
  std::vector<int> cpus;
};

bool has_ranks(const std::vector<ProcessSample>& samples) {
  std::set<int> ranks;
  for (const ProcessSample& sample : samples) {
    for (const auto& entry : sample.processes) {
      if (entry.rank) ranks.insert(*entry.rank);
    }
  }
  return ranks.size() > 1;
}

/// A rank that has ended early goes on counting, as idle.
std::vector<double> use_of(const Crew& crew, Range span, bool is_rank) {
  std::vector<double> busy;
  for (int64_t i = span.begin; i < span.end; ++i) {
    if (crew.busy.contains(i) || is_rank) busy.push_back(crew.busy.contains(i) ? crew.busy.at(i) : 0);
  }
  return busy;
}

std::map<int, Crew> crews_of(const std::vector<ProcessSample>& samples, bool by_rank) {
  std::set<int> parents;
  for (const ProcessSample& sample : samples) {
    for (const auto& entry : sample.processes) parents.insert(entry.state.parent);
  }
  std::map<int, Crew> crews;
  std::map<int, double> used;
  for (int64_t i = 0; i < std::ssize(samples); ++i) {
    for (const auto& [state, rank, cpus] : samples[i].processes) {
      const double seconds = state.cpu_seconds - std::exchange(used[state.pid], state.cpu_seconds);
      if (i == 0 || (by_rank ? !rank : parents.contains(state.pid) && seconds == 0)) continue;
      Crew& crew = crews[by_rank ? rank.value_or(0) : state.pid];
      crew.busy[i] += seconds / (samples[i].time - samples[i - 1].time);
      crew.memory[i] += state.memory_bytes;
      crew.memory_bytes = std::max(crew.memory_bytes, state.memory_bytes);
      crew.pids.insert(state.pid);
      crew.name = state.name;
      crew.cpus = cpus;
    }
  }
  return crews;
}

/// Imports and set-up keep every process busy, and its memory growing. They end with the first second in which one
/// works and does not grow.
int64_t end_of_start_up(const std::vector<ProcessSample>& samples, const std::map<int, Crew>& crews, Range span) {
  for (int64_t first = span.begin, last = first; first < span.end; ++first) {
    while (last < span.end && samples[last].time - samples[first].time < 1) ++last;
    const auto is_steady = [&](const auto& entry) {
      const Crew& crew = entry.second;
      return crew.memory.contains(first) && crew.memory.contains(last) &&
             crew.memory.at(last) < 1.01 * crew.memory.at(first) &&
             median(use_of(crew, {first, last + 1}, /*is_rank=*/true)) >= least_work;
    };
    if (span.end - first < static_cast<int64_t>(fewest_samples)) break;
    if (std::ranges::any_of(crews, is_steady)) return first;
  }
  return span.begin;
}

}  // namespace

Idleness judge_gpus(const Sample& before, const std::vector<Sample>& samples, const std::vector<int>& indices) {
  Idleness result{"GPU", {}, {}, {}};
  const auto on_any = [&](int64_t i, auto holds) {
    return std::ranges::any_of(indices,
                               [&](int index) { return holds(samples[i].gpus.at(index), before.gpus.at(index)); });
  };
  const auto works = [](const GpuReading& gpu, const GpuReading& earlier) {
    return gpu.utilisation >= least_work &&
           (earlier.processes.empty() || gpu.processes.size() > earlier.processes.size());
  };
  const auto is_used = [&](const GpuReading& gpu, const GpuReading& earlier) {
    return works(gpu, earlier) || gpu.processes.size() > earlier.processes.size() ||
           has_grown(gpu.memory_bytes, earlier);
  };
  const Range span = active_span(samples.size(), [&](int64_t i) { return on_any(i, works); });
  // A job may launch several times, and the time in between is start-up too. One that never works is judged on all.
  const bool ever_works = span.size() > 0 && on_any(span.begin, works);
  std::vector<const Sample*> judged;
  for (int64_t i = span.begin; i < span.end; ++i) {
    if (!ever_works || on_any(i, is_used)) judged.push_back(&samples[i]);
  }
  if (judged.size() < fewest_samples) return {"GPU", {}, {}, too_short};
  for (const int index : indices) {
    std::vector<const GpuReading*> readings;
    for (const Sample* sample : judged) readings.push_back(&sample->gpus.at(index));
    const Worker& worker = result.workers.emplace_back(describe_gpu(before.gpus.at(index), readings, index));
    if (worker.state == "unknown")
      result.no_verdict =
          fmt::format("GPU {}'s utilisation is not known: {}", index, readings.back()->missing.at("utilisation"));
  }
  mark_waiting(result.workers, before);
  report(
      result, "idle", Code::IdleGpus,
      "sat idle, with no process of the job on them. Check the job's number of processes, and its parallel degrees.");
  report(result, "holding", Code::IdleMemory,
         "held the job's memory, but did no work. The job has processes there that get nothing to compute.");
  report(
      result, "waiting", Code::WaitingGpus,
      "read as fully busy, but drew little power. That is a kernel that waits, as in a collective whose peer is late.");
  for (const Worker& worker : result.workers) {
    if (worker.pids.size() < 2) continue;
    result.findings.push_back(finding_of({Code::SharedDevice, {}, {worker.number}},
                                         "{} of the job's processes ({}) are on GPU {}. Check that each chooses its "
                                         "device by its local rank, before its first CUDA call.",
                                         worker.pids.size(), join(worker.pids), worker.number));
  }
  return result;
}

Idleness judge_processes(const std::vector<ProcessSample>& samples) {
  const bool by_rank = has_ranks(samples);
  Idleness result{by_rank ? "rank" : "process", {}, {}, {}};
  std::map<int, Crew> crews = crews_of(samples, by_rank);
  Range span = active_span(samples.size(), [&](int64_t i) {
    return std::ranges::any_of(crews, [&](const auto& entry) {
      return entry.second.busy.contains(i) && entry.second.busy.at(i) >= least_work;
    });
  });
  span.begin = end_of_start_up(samples, crews, span);
  std::map<int, std::vector<int>> pinned;
  for (const auto& [number, crew] : crews) {
    const std::vector<double> busy = use_of(crew, span, by_rank);
    // A helper that came and went is no worker.
    if (busy.size() < fewest_samples || 2 * std::ssize(busy) < span.size()) continue;
    const bool works = median(busy) >= least_work;
    result.workers.push_back({number,
                              crew.name,
                              works ? "working" : "idle",
                              median(busy),
                              {},
                              crew.memory_bytes,
                              {crew.pids.begin(), crew.pids.end()}});
    if (works && crew.cpus.size() == 1) pinned[crew.cpus.front()].push_back(number);
  }
  if (result.workers.empty()) result.no_verdict = too_short;
  // Without ranks, a small process that sleeps is likelier a helper, such as tee, than a worker.
  const double largest =
      result.workers.empty() ? 0 : std::ranges::max(result.workers, {}, &Worker::memory_bytes).memory_bytes.value_or(0);
  std::erase_if(result.workers, [&](const Worker& worker) {
    return result.noun != "rank" && worker.state == "idle" && worker.memory_bytes < largest / 4;
  });
  report(result, "idle", Code::IdleProcesses, "held memory, but did no work.");
  for (const auto& [cpu, numbers] : pinned) {
    if (numbers.size() > 1 && allowed_cpus(0).size() > 1)
      result.findings.push_back(finding_of({Code::SharedDevice, {}, numbers},
                                           "{} are all bound to CPU {}. Check the launcher's binding.",
                                           numbered(result.noun, numbers), cpu));
  }
  return result;
}

}  // namespace isograd
