#pragma once

#include "harness/launch/machine.hpp"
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

struct RunArguments {
  std::string out;
  bool overwrite = false;
  bool keep_traces = false;
  DeviceRequest devices;
  std::string invoked_as;
};

ExitStatus run_command(const Suite& suite, const RunArguments& arguments);
ExitStatus plan_command(const Suite& suite, bool json);
ExitStatus list_command(const Suite& suite);
ExitStatus doctor_command();

}  // namespace isograd
