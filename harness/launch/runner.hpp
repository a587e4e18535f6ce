#pragma once

#include <functional>
#include <set>

#include "harness/launch/job_launch.hpp"
#include "harness/launch/judge_client.hpp"
#include "harness/plan/suite.hpp"
#include "reports/report_file.hpp"

namespace isograd {

struct RunOptions {
  fs::path out;
  DeviceRequest devices;
  bool keep_traces = false;
  std::string command;      ///< How the user calls isograd, as one shell word.
  std::string python = {};  ///< As the user gave it.
  std::function<void(const Case&)> on_start = [](const Case&) {};
  /// Every few seconds of a long case, with what is being done.
  std::function<void(const Case&, const std::string&)> on_progress = [](const Case&, const std::string&) {};
  std::function<void(const CaseResult&)> on_finish = [](const CaseResult&) {};
};

/// For RunOptions::on_progress: a line on standard error, at most twice a minute.
std::function<void(const Case&, const std::string&)> progress_log();

/// The command line that gives this case alone to one of isograd's commands.
std::string reproduce_line(const std::string& command, const Case& c, const RunOptions& options);
std::set<std::string> backends_of(const std::vector<Placement>& placements);
/// A report's keys that do not change during a run.
Json report_head(const Suite& suite, const Machine& machine, const std::set<std::string>& backends);
/// Where a case's trace goes, from the report's folder.
fs::path case_folder(const std::string& id);
/// What a result says of the case itself.
CaseResult describe_case(const Case& c);

/// The words that give a command the same hosts and launcher.
std::vector<std::string> launch_arguments(const LaunchRequest& request);
int widest_case(const Suite& suite);

/// For each case. Throws UsageError if the devices asked for are not there.
std::vector<Placement> place_all(const Suite& suite, const Machine& machine, const DeviceRequest& request);

/// Runs a suite's cases, one launch for each world size and for each large case, and keeps the report up to date.
class Runner {
 public:
  Runner(const Suite& suite, std::vector<Placement> placements, const Programs& programs, const Machine& machine,
         RunOptions options);

  /// Goes on after a crash or a hang, and stops early only for a signal or a full disk.
  const ReportFile& run();

 private:
  using Batch = std::deque<size_t>;

  std::optional<std::string> obstacle(const Case& c, const Placement& placement) const;
  /// Runs and judges the cases that are waiting.
  void run_batches();
  void await_verdicts();
  /// Takes the cases that it has dealt with off the batch: all, unless the job was lost on the way.
  void launch(Batch& batch);

  void give_up(Batch& batch, const Launch& ranks, const Finding& finding);
  JudgeClient& judge_for(const Case& c);
  void collect_verdicts(bool awaited);
  /// Puts a case back to wait for a second run, if its sketches could not decide. Returns whether it did.
  bool run_again(size_t index, double seconds, const Verdict& verdict);
  void conclude(size_t index, double seconds, Verdict verdict);
  bool stopping();
  fs::path folder_of(size_t index) const { return case_folder(suite_.cases[index].id); }

  const Suite& suite_;
  std::vector<Case> cases_ = suite_.cases;  ///< As they are run: a second run writes more gradients whole.
  Batch waiting_;
  const Programs& programs_;
  const Machine& machine_;
  RunOptions options_;
  std::vector<Placement> placements_;
  ReportFile report_;
  fs::path scratch_;
  std::map<bool, JudgeClient> judges_;  ///< One for each environment: with coarse products, and without.
  std::map<size_t, std::vector<std::string>> transports_;
  int widest_ = widest_case(suite_);
  std::map<size_t, double> unjudged_;  ///< Cases that have left files and have no verdict, with their seconds so far.
};

}  // namespace isograd
