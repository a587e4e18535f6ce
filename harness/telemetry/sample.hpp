#pragma once

#include "harness/support/fields.hpp"

namespace isograd {

struct GpuProcess {
  int pid = 0;
  std::optional<int64_t> memory_bytes;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(pid, memory_bytes); }
};

/// Any query can be refused, and then has its reason in `missing`.
struct GpuReading {
  std::string uuid;
  std::optional<double> utilisation;  ///< The share of time in which any kernel ran. Waiting in NCCL counts.
  std::optional<double> memory_bytes;
  std::optional<double> watts;
  std::optional<double> limit_watts;
  std::optional<double> joules;     ///< Since the driver was loaded.
  std::optional<double> throttled;  ///< 1 if power or heat holds the clocks down, and else 0.
  std::vector<GpuProcess> processes;
  std::map<std::string, std::string> missing;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(uuid, utilisation, memory_bytes, watts, limit_watts, joules, throttled);
    ISOGRAD_OPTIONAL_FIELDS(processes, missing);
  }
};

/// One host at one moment.
struct Sample {
  double time = 0;               ///< On the host's monotonic clock.
  std::vector<GpuReading> gpus;  ///< By NVML's index, which is not CUDA's.
  std::optional<double> cpu_joules;
  std::map<std::string, std::string> missing;  ///< Why there are no "gpus", or no "cpu_joules".
  std::string host = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(time);
    ISOGRAD_OPTIONAL_FIELDS(gpus);
    ISOGRAD_FIELDS(cpu_joules);
    ISOGRAD_OPTIONAL_FIELDS(host, missing);
  }
};

/// A trace's timed/telemetry.json.
struct Telemetry {
  std::vector<Sample> samples;
  std::vector<int> pids;  ///< Of the ranks.
  /// The GPUs whose readings stand for those of ranks that name none, in turn.
  Strings assumed_gpus;
  /// For each rank, what to add to its monotonic clock to get that of rank 0, by their wall clocks. Empty on one host.
  std::vector<double> clock_offsets = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(samples);
    ISOGRAD_OPTIONAL_FIELDS(pids, clock_offsets, assumed_gpus);
  }
};

}  // namespace isograd
