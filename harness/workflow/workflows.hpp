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

ExitStatus run_command(const Suite& suite, const Request& request);
ExitStatus bench_command(const Suite& suite, const Request& request, const BenchOptions& options);
ExitStatus verify_command(const Script& script, const Request& request);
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
