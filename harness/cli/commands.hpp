#pragma once

#include "harness/workflow/workflows.hpp"

namespace isograd {

/// Which cases a command is about: a suite, or the keys of one case.
struct Selection {
  std::string suite;
  std::map<std::string, std::string> flags;  ///< By suite key; those that were given.
  Strings settings;                          ///< KEY=VALUE.
  Strings filters;
  std::string shard;
  Strings accept;
  Strings command;  ///< What follows --.

  /// The keys that were given. Throws UsageError.
  Json overrides() const;
  /// Throws UsageError for bad input, and std::runtime_error if no case is left.
  Suite load() const;
};

struct PlanArguments {
  bool json = false;
  std::string calibration;  ///< A report.
  int ranks_per_host = 0;   ///< 0 for that report's.
};

struct FormatArguments {
  Strings paths;
  std::string format = "terminal";
  OutputArguments output;
};

struct CompareArguments {
  FormatArguments formats;
  bool gate = false;
  std::string threshold = "10%";
  size_t nights = 0;  ///< 0 for all.
  size_t keep = 0;
  std::string run_id;
  std::string reason;  ///< For `accept`.
};

struct SelftestArguments {
  OutputArguments output;
  std::string device = "cuda";
  std::string python;
  Strings only;
  Strings skipped;
};

ExitStatus plan_command(const Suite& suite, const PlanArguments& arguments);
ExitStatus list_command(const Suite& suite);
ExitStatus report_command(const FormatArguments& arguments);
ExitStatus compare_command(const CompareArguments& arguments);
ExitStatus accept_command(const CompareArguments& arguments);
ExitStatus doctor_command(const LaunchRequest& launch);
ExitStatus selftest_command(const SelftestArguments& arguments);

}  // namespace isograd
