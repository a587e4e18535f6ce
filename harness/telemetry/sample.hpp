#pragma once

#include "harness/support/fields.hpp"

namespace isograd {

struct GpuProcess {
  int pid = 0;
  std::optional<int64_t> memory_bytes;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("pid", self.pid);
    field("memory_bytes", self.memory_bytes);
  }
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

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("uuid", self.uuid);
    field("utilisation", self.utilisation);
    field("memory_bytes", self.memory_bytes);
    field("watts", self.watts);
    field("limit_watts", self.limit_watts);
    field("joules", self.joules);
    field("throttled", self.throttled);
    field("processes", self.processes, may_be_absent);
    field("missing", self.missing, may_be_absent);
  }
};

/// One host at one moment.
struct Sample {
  double time = 0;               ///< On the host's monotonic clock.
  std::vector<GpuReading> gpus;  ///< By NVML's index, which is not CUDA's.
  std::optional<double> cpu_joules;
  std::map<std::string, std::string> missing;  ///< Why there are no "gpus", or no "cpu_joules".
  std::string host = {};

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("time", self.time);
    field("gpus", self.gpus, may_be_absent);
    field("cpu_joules", self.cpu_joules);
    field("host", self.host, may_be_absent);
    field("missing", self.missing, may_be_absent);
  }
};

/// A trace's timed/telemetry.json.
struct Telemetry {
  std::vector<Sample> samples;
  std::vector<int> pids;  ///< Of the ranks.
  /// The GPUs whose readings stand for those of ranks that name none, in turn.
  std::vector<std::string> assumed_gpus;
  /// For each rank, what to add to its monotonic clock to get that of rank 0, by their wall clocks. Empty on one host.
  std::vector<double> clock_offsets = {};

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("samples", self.samples);
    field("pids", self.pids, may_be_absent);
    field("clock_offsets", self.clock_offsets, may_be_absent);
    field("assumed_gpus", self.assumed_gpus, may_be_absent);
  }
};

}  // namespace isograd
