#pragma once

#include "harness/launch/machine.hpp"
#include "harness/launch/postmortem.hpp"
#include "harness/launch/process.hpp"
#include "harness/launch/roll.hpp"
#include "harness/launch/transport.hpp"
#include "harness/telemetry/sample.hpp"

namespace isograd {

/// A folder that is removed with its owner.
class ScratchFolder {
 public:
  /// A new folder inside `parent`.
  explicit ScratchFolder(const fs::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Whether a folder's disk is all but full at this moment.
bool has_no_room(const fs::path& folder);

/// What each rank runs. The program gets the launch folder, which holds `job`, as its last argument.
struct RankProgram {
  std::vector<std::string> command;
  Json job;
  int world_size;
  bool shares_cores;
  bool pinned = false;
};

/// The ranks of one job, started through the machine's launcher. None is left once this is destroyed.
class Launch {
 public:
  Launch(const Programs& programs, const Machine& machine, const RankProgram& program, const fs::path& parent);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  /// What the ranks say of a part of the job, once it is done.
  std::optional<Json> done(size_t index) const;
  /// The devices' samples that this has not yet given, up to a moment on rank 0's monotonic clock.
  Telemetry telemetry(double until);
  /// Those that NCCL has used so far.
  std::vector<std::string> transports();
  /// Looks at the ranks. A finding means that the job is lost.
  std::optional<Finding> check(double timeout);
  /// Whether any rank got as far as the first case.
  bool started() const { return started_; }
  bool waits_for_judge() const { return waits_for_judge_; }

  /// Copies the ranks' and the launcher's output into a folder.
  void keep_logs(const fs::path& folder) const;
  /// Lets the ranks leave by themselves, after the last case.
  void finish();

  /// `closely` adds what only a finding needs.
  RankStates look(bool closely) const;

 private:
  struct Heard {
    uint16_t beats;
    double at;
  };

  void call_roll();
  /// Whether any rank has got anywhere since the last look.
  bool note_progress(const RankStates& ranks, double now);
  Finding explain(const std::optional<int>& launcher_status, double patience) const;

  ScratchFolder scratch_;
  ScratchFolder shared_memory_;
  LaunchFolder folder_;
  int world_size_;
  bool remote_;
  File log_;
  Process launcher_;
  std::map<int, Seat> seats_;
  std::map<int, Heard> heard_;
  std::map<int, std::streamoff> telemetry_read_;
  TransportReader transports_;
  uint64_t progress_ = 0;
  double progressed_at_;
  double looked_at_;
  bool started_ = false;
  bool waits_for_judge_ = false;
};

}  // namespace isograd
