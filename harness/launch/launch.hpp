#pragma once

#include "harness/cluster/machine.hpp"
#include "harness/cluster/transport.hpp"
#include "harness/launch/postmortem.hpp"
#include "harness/protocol/rendezvous.hpp"
#include "harness/support/process.hpp"
#include "harness/telemetry/sample.hpp"

namespace isograd {

/// What each rank runs. The program gets the launch folder, which holds `job`, as its last argument.
struct RankProgram {
  Strings command;
  Json job;
  int world_size;
  bool shares_cores;
  bool pinned = false;
  bool is_script = false;  ///< A user's. It has no timed pass, and only an optimizer step shows its progress.
  /// The command is the user's own, and starts ranks with no keepers. They say themselves how many they are.
  bool attaches = false;
  std::map<std::string, std::string> variables = {};  ///< For the ranks, in place of this process's.
};

/// What the caller does while ranks run.
struct Supervision {
  /// Takes what the ranks have finished, and says whether that is all.
  std::function<bool()> is_done;
  /// How long the ranks may now stand still.
  std::function<double()> timeout;
  double poll_seconds;
};

/// The ranks of one job, started through the machine's launcher. None is left once this is destroyed, nor
/// any process that they started.
class Launch {
 public:
  Launch(const Machine& machine, const RankProgram& program, const fs::path& parent);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  /// What the ranks say of a part of the job, once it is done.
  std::optional<Json> done(const std::string& part) const;
  std::optional<Json> done(size_t index) const { return done(std::to_string(index)); }
  const LaunchFolder& folder() const { return folder_; }
  /// 0 while it is not known.
  int world_size() const { return world_size_; }
  /// The launcher's wait status, once it has ended.
  std::optional<int> ending() { return launcher_.poll(); }
  /// The devices' samples that this has not yet given, up to a moment on rank 0's monotonic clock.
  Telemetry telemetry(double until);
  /// Those that NCCL has used so far.
  Strings transports();
  /// Until the work is done, or else the job is lost, which gives a finding. Throws if a signal comes first.
  std::optional<Finding> follow(const Supervision& supervision);
  /// One look of those that follow() takes. A finding means that the job is lost.
  std::optional<Finding> check(double timeout);

  /// Whether one of the ranks has said that this is why it ends.
  bool failed_of(FlightRecord::Failure failure) const;
  bool is_script() const { return is_script_; }
  /// Whether any rank got as far as the first case.
  bool started() const { return started_; }
  bool waits_for_judge() const { return waits_for_judge_; }

  /// The share of the ranks' cores that other work has taken, on the worst host. isograd itself used `own_cores`.
  std::optional<double> load(double own_cores) const;

  /// Copies the ranks' and the launcher's output into a folder, without secrets.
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

  void gather_locations();
  /// Whether any rank has got anywhere since the last look.
  bool note_progress(const RankStates& ranks, double now);
  Finding explain(const std::optional<int>& launcher_status, double patience) const;

  ScratchFolder scratch_;
  ScratchFolder shared_memory_;
  LaunchFolder folder_;
  int world_size_;
  bool is_script_;
  bool attaches_;
  bool remote_;
  File log_;
  Process launcher_;
  std::map<int, RankLocation> locations_;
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
