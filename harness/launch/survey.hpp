#pragma once

#include "harness/cluster/machine.hpp"
#include "reports/model/findings.hpp"

namespace isograd {

/// `isograd describe-host PYTHON FOLDER` is the rank of a survey. PYTHON is "-" if none is needed.
constexpr const char* describe_host_command = "describe-host";
int describe_host(const std::string& python, const LaunchFolder& launch);

struct Needs {
  LaunchRequest launch;
  int widest = 1;  ///< The largest world size.
  bool python = false;
  fs::path out;           ///< Where the report will go. It need not exist yet.
  Strings left_out = {};  ///< Addresses of hosts.
  double patience = 120;
};

/// This host, and those that the launcher reaches. Throws UsageError if they share no folder, and std::runtime_error
/// if ranks cannot start on them.
Machine survey(const Programs& programs, const Needs& needs);

/// The listed hosts on which no rank starts, by their addresses, each with what became of its launch. It tries parts of
/// the list side by side, and goes on into those that fail.
std::map<std::string, Finding> find_unreachable(const Programs& programs, const Needs& needs);

}  // namespace isograd
