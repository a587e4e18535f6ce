#pragma once

#include "harness/workflow/timing.hpp"
#include "reports/model/report.hpp"

// The commands that start processes. Each but `watch` and `export` is a short use of Driver.

namespace isograd {

struct WatchArguments {
  OutputArguments output;
  Strings command;
  double interval = 0.5;
};

struct AuditArguments {
  OutputArguments output;
  Strings command;
  Strings accept;
  std::string overhead = "2%";
  double timeout = 600;
  bool stop_on_finding = false;
  std::string resumes;
  std::string prometheus;
};

struct ShrinkArguments {
  std::string report;
  std::string only = "*";  ///< A glob over the ids.
  int repeats = 10;
  double timeout = 0;  ///< 0 for the case's own.
};

struct TriageArguments {
  int world = 0;  ///< 0 for every device.
  Json keys;      ///< Of the training.
  Strings faults;
  double timeout = 30;
  double slowdown = 0;  ///< 0 for the default of the kind of device.
  bool all_pairs = false;
  Strings words;  ///< That run it again.
};

struct TuneArguments {
  int world = 0;
  Json keys;  ///< Of the workload. A layout's items stay fixed.
  double budget = 600;
  int64_t memory_bytes = 0;  ///< 0 for what the devices have.
  std::string goal = "speed";
  bool only_lists = false;
};

ExitStatus run_command(const Suite& suite, const Request& request);
ExitStatus bench_command(const Suite& suite, const Request& request, const BenchOptions& options);
ExitStatus verify_command(const Script& script, const Request& request);
ExitStatus shrink_command(const ShrinkArguments& arguments, Request request);
ExitStatus triage_command(const TriageArguments& arguments, const Request& request);
ExitStatus tune_command(const TuneArguments& arguments, const Request& request);
ExitStatus check_command(const Strings& traces, const Request& request);
/// One report, if the paths have the audits of several hosts of one job. Throws UsageError.
std::optional<Report> merge_audits(const Strings& paths);
/// The same for `watch`, as text. Empty if the paths have anything else.
std::optional<std::string> merge_watches(const Strings& paths, bool as_json);
ExitStatus export_command(const Suite& suite, const std::string& out);
// These return the command's own status if that failed.
int audit_command(const AuditArguments& arguments);
int watch_command(const WatchArguments& arguments);

}  // namespace isograd
