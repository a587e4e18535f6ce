#pragma once

#include "harness/support/fields.hpp"
#include "harness/support/text.hpp"

// What isograd and the processes that it starts tell each other. They share one folder for each launch.

namespace isograd {

/// Where the ranks of a case compute, and what carries their tensors.
struct Placement {
  std::string device;   ///< "cpu" or "cuda".
  std::string backend;  ///< "mpi", "gloo" or "nccl".
  bool shares_devices = false;
  bool shares_cores = false;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("device", self.device);
    field("backend", self.backend);
    field("shares_devices", self.shares_devices);
    field("shares_cores", self.shares_cores);
  }
};

/// What the ranks do with a case.
enum class Duty {
  Run,       ///< A traced pass, then a timed one.
  Time,      ///< The timed pass alone.
  Silent,    ///< The same with no communication.
  Timeline,  ///< The same, with each rank's slices.
  Collectives,
  Peak,  ///< Measures the device's rate in the case's precision.
};
NLOHMANN_JSON_SERIALIZE_ENUM(Duty, {{Duty::Run, "run"},
                                    {Duty::Time, "time"},
                                    {Duty::Silent, "silent"},
                                    {Duty::Timeline, "timeline"},
                                    {Duty::Collectives, "collectives"},
                                    {Duty::Peak, "peak"}})

/// A stretch of a rank's time, in seconds on the host's monotonic clock.
struct Slice {
  std::string lane;
  std::string name;
  double start = 0;
  double end = 0;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("lane", self.lane);
    field("name", self.name);
    field("start", self.start);
    field("end", self.end);
  }
};
/// The one lane whose slices nest. Each other is a group's.
constexpr const char* compute_lane = "compute";
inline fs::path slices_path(const fs::path& trace, int rank) { return trace / "timed" / cat("slices-", rank, ".json"); }

struct JobCase {
  std::string trace;  ///< The folder to write it in.
  Json config;
  Duty duty = Duty::Run;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("trace", self.trace);
    field("config", self.config);
    field("duty", self.duty, may_be_absent);
  }
};

/// The cases that one launch runs, in order.
struct Job {
  int world_size = 0;
  Placement placement;
  std::string quiet_lock;  ///< Held by the judge while it works, and by rank 0 during a timed pass.
  std::vector<JobCase> cases;
  // For an engine that is not the worker itself.
  std::string worker;
  std::string memory_library;  ///< Empty if it is built for another LibTorch than the engine has.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("world_size", self.world_size);
    field("placement", self.placement);
    field("quiet_lock", self.quiet_lock);
    field("cases", self.cases);
    field("worker", self.worker);
    field("memory_library", self.memory_library);
  }
};

/// How all ranks have ended a case.
struct CaseEnding {
  double seconds = 0;
  std::optional<std::string> unsupported = {};  ///< Why the engine cannot run it.
  double ended_at = 0;                          ///< On the host's monotonic clock.
  Json result = {};                             ///< Of a duty that writes no files.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("seconds", self.seconds);
    field("unsupported", self.unsupported);
    field("ended_at", self.ended_at);
    field("result", self.result, may_be_absent);
  }
};

struct LaunchFolder {
  fs::path path;

  fs::path job() const { return path / "job.json"; }
  fs::path setup() const { return path / "setup.json"; }
  /// In a folder of its own, which only one process can make.
  fs::path seat(int rank) const { return path / cat("seat-", rank) / "seat.json"; }
  /// All seats. A launch on this host alone has none.
  fs::path roll() const { return path / "roll.json"; }
  /// A line for each sample of a host's devices, by the first rank there.
  fs::path telemetry(int rank) const { return path / cat("telemetry-", rank, ".jsonl"); }
  fs::path nccl_log(int rank) const { return path / cat("nccl-", rank, ".log"); }
  fs::path launcher_log() const { return path / "launcher.log"; }
  fs::path log(int rank) const { return path / cat("rank-", rank, ".log"); }
  fs::path record(int rank) const { return path / cat("rank-", rank, ".record"); }
  /// Appears once all ranks have finished that case, or that rank has finished a script.
  fs::path done(size_t index) const { return path / cat("done-", index); }
};

/// Tells the worker which rank the launcher meant it to be.
constexpr const char* rank_variable = "ISOGRAD_RANK";
/// The path of its flight record.
constexpr const char* record_variable = "ISOGRAD_RECORD";
constexpr const char* local_rank_variable = "ISOGRAD_LOCAL_RANK";

struct ProbedGpu {
  std::string name;
  std::string uuid;
  int64_t memory_bytes = 0;
  int compute_capability = 0;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("name", self.name);
    field("uuid", self.uuid);
    field("memory_bytes", self.memory_bytes);
    field("compute_capability", self.compute_capability);
  }
};

/// The answer of `isograd-worker --probe`. isograd links neither LibTorch nor MPI, so it has to ask.
struct Probe {
  std::map<std::string, std::string> versions;
  std::vector<ProbedGpu> gpus;
  std::string why_no_gpu;
  std::string accelerator = "cuda";  ///< The type of `gpus`, as at::Device parses it.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("versions", self.versions);
    field("gpus", self.gpus);
    field("why_no_gpu", self.why_no_gpu);
    field("accelerator", self.accelerator, may_be_absent);
  }
};

}  // namespace isograd
