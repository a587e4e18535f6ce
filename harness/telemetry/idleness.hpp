#pragma once

#include "harness/telemetry/processes.hpp"
#include "harness/telemetry/sample.hpp"
#include "reports/model/result.hpp"

// What `isograd watch` makes of its samples. A job's start and end are left out: only the samples from the first to
// the last in which anything works are judged, and by their medians.
namespace isograd {

/// A GPU, or where there is none, a process.
struct Worker {
  int number = 0;  ///< NVML's index, the launcher's rank, or else the process id.
  std::string name;
  std::string state;  ///< "working", "idle", "holding", "waiting", "other job" or "unknown".
  std::optional<double> busy = {};
  std::optional<double> watts = {};
  std::optional<double> memory_bytes = {};
  std::vector<int> pids = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(number, name, state, busy, watts, memory_bytes, pids); }
};

struct Idleness {
  std::string noun;  ///< What a worker's number counts: "GPU", "rank" or "process".
  std::vector<Worker> workers;
  std::vector<Finding> findings;
  std::optional<std::string> no_verdict;
};

/// `before` is from before the job started, and `indices` are the GPUs that it may use.
Idleness judge_gpus(const Sample& before, const std::vector<Sample>& samples, const std::vector<int>& indices);

struct ProcessSample {
  struct Entry {
    ProcessState state;
    std::optional<int> rank;
    std::vector<int> cpus;
  };
  double time;
  std::vector<Entry> processes;
};
Idleness judge_processes(const std::vector<ProcessSample>& samples);

}  // namespace isograd
