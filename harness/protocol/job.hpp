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

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(device, backend, shares_devices, shares_cores); }
};

/// What the ranks do with a case.
enum class Mode {
  TraceAndTime,
  Time,  ///< The timed pass alone.
  TimeWithoutCommunication,
  Timeline,  ///< The timed pass, with each rank's slices.
  Collectives,
  Links,      ///< The collectives in a second or two, for a calibration.
  PeakFlops,  ///< Measures the device's rate in the case's precision.
  Digest,     ///< Trains with deterministic kernels, and gives a Training.
};
NLOHMANN_JSON_SERIALIZE_ENUM(Mode, {{Mode::TraceAndTime, "trace-and-time"},
                                    {Mode::Time, "time"},
                                    {Mode::TimeWithoutCommunication, "time-without-communication"},
                                    {Mode::Timeline, "timeline"},
                                    {Mode::Collectives, "collectives"},
                                    {Mode::Links, "links"},
                                    {Mode::PeakFlops, "peak-flops"},
                                    {Mode::Digest, "digest"}})

/// A stretch of a rank's time, in seconds on the host's monotonic clock.
struct Slice {
  std::string lane;
  std::string name;
  double start = 0;
  double end = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(lane, name, start, end); }
};
/// The one lane whose slices nest. Each other is a group's.
constexpr const char* compute_lane = "compute";
inline fs::path slices_path(const fs::path& trace, int rank) {
  return trace / "timed" / fmt::format("slices-{}.json", rank);
}

struct JobCase {
  std::string trace;  ///< The folder to write it in.
  Json config;
  Mode mode = Mode::TraceAndTime;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(trace, config);
    ISOGRAD_OPTIONAL_FIELDS(mode);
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

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(world_size, placement, quiet_lock, cases, worker, memory_library);
  }
};

/// How all ranks have ended a case.
struct CaseEnding {
  double seconds = 0;
  std::optional<std::string> unsupported = {};  ///< Why the engine cannot run it.
  double ended_at = 0;                          ///< On the host's monotonic clock.
  Json result = {};                             ///< Of a mode that writes no files.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(seconds, unsupported, ended_at);
    ISOGRAD_OPTIONAL_FIELDS(result);
  }
};

struct LaunchFolder {
  fs::path path;

  fs::path job() const { return path / "job.json"; }
  fs::path setup() const { return path / "setup.json"; }
  /// In a folder of its own, which only one process can make.
  fs::path location(int rank) const { return path / fmt::format("location-{}", rank) / "location.json"; }
  /// All locations. A launch on this host alone has none.
  fs::path locations() const { return path / "locations.json"; }
  /// A line for each sample of a host's devices, by the first rank there.
  fs::path telemetry(int rank) const { return path / fmt::format("telemetry-{}.jsonl", rank); }
  fs::path nccl_log(int rank) const { return path / fmt::format("nccl-{}.log", rank); }
  fs::path launcher_log() const { return path / "launcher.log"; }
  fs::path log(int rank) const { return path / fmt::format("rank-{}.log", rank); }
  fs::path record(int rank) const { return path / fmt::format("rank-{}.record", rank); }
  /// Appears once all ranks have finished that case, or that rank has finished a script.
  fs::path done(const std::string& part) const { return path / fmt::format("done-{}", part); }
  fs::path done(size_t index) const { return done(std::to_string(index)); }
  /// Appears once a rank of the user's own launcher knows how many there are.
  fs::path world() const { return path / "world.json"; }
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

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, uuid, memory_bytes, compute_capability); }
};

/// The answer of `isograd-worker --probe`. isograd links neither LibTorch nor MPI, so it has to ask.
struct Probe {
  std::map<std::string, std::string> versions;
  std::vector<ProbedGpu> gpus;
  std::string why_no_gpu;
  std::string accelerator = "cuda";  ///< The type of `gpus`, as at::Device parses it.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(versions, gpus, why_no_gpu);
    ISOGRAD_OPTIONAL_FIELDS(accelerator);
  }
};

}  // namespace isograd
