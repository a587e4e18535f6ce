#pragma once

#include "harness/workflow/timing.hpp"

// The commands that start processes. Each but `watch` and `export` is a short use of Driver.

namespace isograd {

struct WatchArguments {
  OutputArguments output;
  Strings command;
  double interval = 0.5;
};

ExitStatus run_command(const Suite& suite, const Request& request);
ExitStatus bench_command(const Suite& suite, const Request& request, const BenchOptions& options);
ExitStatus verify_command(const Script& script, const Request& request);
ExitStatus check_command(const Strings& traces, const Request& request);
ExitStatus export_command(const Suite& suite, const std::string& out);
/// Returns the command's own status if that failed.
int watch_command(const WatchArguments& arguments);

}  // namespace isograd
