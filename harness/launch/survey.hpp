#pragma once

#include "harness/cluster/machine.hpp"

namespace isograd {

/// `isograd describe-host PYTHON FOLDER` is the rank of a survey. PYTHON is "-" if none is needed.
constexpr const char* describe_host_command = "describe-host";
int describe_host(const std::string& python, const LaunchFolder& launch);

struct Needs {
  LaunchRequest launch;
  int widest = 1;  ///< The largest world size.
  bool python = false;
  fs::path out;  ///< Where the report will go. It need not exist yet.
};

/// This host, and those that the launcher reaches. Throws UsageError if they share no folder, and std::runtime_error
/// if ranks cannot start on them.
Machine survey(const Programs& programs, const Needs& needs);

}  // namespace isograd
