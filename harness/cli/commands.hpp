#pragma once

#include "harness/launch/bencher.hpp"
#include "harness/launch/verifier.hpp"
#include "harness/plan/suite.hpp"
#include "reports/result.hpp"

namespace isograd {

/// Which cases a command is about: a suite, or the keys of one case.
struct Selection {
  std::string suite;
  std::map<std::string, std::string> flags;  ///< By suite key; those that were given.
  std::vector<std::string> settings;         ///< KEY=VALUE.
  std::vector<std::string> filters;
  std::string shard;

  /// Throws UsageError for bad input, and std::runtime_error if no case is left.
  Suite load() const;
};

struct OutputArguments {
  std::string out;
  bool overwrite = false;
  std::string invoked_as;
};

struct RunArguments {
  OutputArguments output;
  bool keep_traces = false;
  DeviceRequest devices;
  std::string python;
};

struct BenchArguments {
  BenchOptions options;
  std::string power_limits;
  std::string given;  ///< These options as the user wrote them, for `reproduce` lines.
};

struct WatchArguments {
  OutputArguments output;
  std::vector<std::string> command;
  double interval = 0.5;
};

struct VerifyArguments {
  OutputArguments output;
  bool keep_traces = false;
  int world_size = 0;
  std::vector<std::string> command;  ///< The script and its arguments.
  bool is_module = false;
  std::string baseline_script;
  std::string baseline_args;
  std::string python;
  int steps = 3;
  double timeout = 120;
  std::string precision;
  std::vector<std::string> accept;
  bool share_devices = false;
  LaunchRequest launch;
};

struct FormatArguments {
  std::vector<std::string> paths;
  std::string format = "terminal";
  OutputArguments output;
};

struct CompareArguments {
  FormatArguments formats;
  bool gate = false;
  std::string threshold = "10%";
  size_t nights = 14;
};

struct SelftestArguments {
  OutputArguments output;
  std::string device = "cuda";
  std::string python;
  std::vector<std::string> only;
  std::vector<std::string> skipped;
};

ExitStatus run_command(const Suite& suite, const RunArguments& arguments);
ExitStatus bench_command(const Suite& suite, const RunArguments& arguments, const BenchArguments& bench);
/// Returns the command's own status if that failed.
int watch_command(const WatchArguments& arguments);
ExitStatus verify_command(const VerifyArguments& arguments);
ExitStatus check_command(const std::vector<std::string>& traces, const OutputArguments& output);
ExitStatus export_command(const Suite& suite, const std::string& out);
ExitStatus plan_command(const Suite& suite, bool json);
ExitStatus list_command(const Suite& suite);
ExitStatus report_command(const FormatArguments& arguments);
ExitStatus compare_command(const CompareArguments& arguments);
ExitStatus doctor_command(const LaunchRequest& launch);
ExitStatus selftest_command(const SelftestArguments& arguments);

}  // namespace isograd
