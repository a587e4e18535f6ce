#pragma once

#include <iostream>

#include "harness/launch/judge_client.hpp"
#include "harness/launch/launch.hpp"
#include "harness/spec/suite.hpp"
#include "harness/workflow/output.hpp"
#include "reports/model/report_file.hpp"

namespace isograd {

/// What the user asks of any command that starts ranks.
struct Request {
  OutputArguments output;
  DeviceRequest devices = {};
  std::string python = {};  ///< As the user gave it.
  bool keep_traces = false;
};

/// The hosts that are asked for. Throws UsageError, before it starts anything, if a report would be replaced.
Machine find_machine(const Request& request, int widest, bool needs_python);

/// What every workflow stands on: the output folder and its lock, the ranks, the judges and the report.
class Driver {
 public:
  /// The report takes its name and shard from `suite`, and expects so many results.
  Driver(const Machine& machine, Request request, const Suite& suite, size_t results, const std::string& backend);

  /// Whatever ends the work, such as a signal or a full disk, the report keeps the results so far and the reason. No
  /// process is left, and no trace that has no result.
  void run(const std::function<void()>& work);

  /// The ranks that run this program.
  Launch launch(const RankProgram& program) const { return {machine, program, scratch()}; }
  /// Follows them, and meanwhile takes the judges' verdicts. Returns what lost the job, if it was neither a signal nor
  /// a full disk, which throw.
  std::optional<Finding> supervise(Launch& ranks, const Supervision& supervision);

  /// It starts on first use. A fault of the machine needs a judge that has it too.
  JudgeClient& judge(bool coarse_matmul = false);
  void await_verdicts();
  /// For a caller with nothing else to do: the verdict, and the seconds that it took.
  std::pair<Verdict, double> judge_now(const fs::path& trace);

  /// A case's folder, for its trace and logs. It stays only if the case gets a result that needs it.
  fs::path folder_for(const std::string& id);
  /// Saves a result at its place in the report, in place of any that is there.
  const CaseResult& publish(size_t position, CaseResult result);

  /// Writes the report's other formats, and prints the summary and their paths.
  ExitStatus close(std::ostream& stream = std::cout) const;
  void write_formats() const;

  ReportFile& report() { return report_; }
  const fs::path& out() const { return folder_.path(); }
  const fs::path& scratch() const { return scratch_->path(); }
  /// Held by a judge while it works, and by rank 0 during a timed pass.
  fs::path quiet_lock() const { return scratch() / "quiet.lock"; }

  const Machine& machine;
  const Request request;

 private:
  void collect_verdicts(bool awaited);
  /// Of this process and its judges.
  double cpu_seconds() const;

  RunFolder folder_;
  ReportFile report_;
  std::unique_ptr<ScratchFolder> scratch_;
  std::map<bool, JudgeClient> judges_;
  std::set<std::string> unpublished_;  ///< The cases that have a folder and no result.
};

}  // namespace isograd
