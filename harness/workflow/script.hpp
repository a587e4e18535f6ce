#pragma once

#include "harness/workflow/driver.hpp"

namespace isograd {

struct ScriptCommand {
  std::string script;
  bool is_module = false;
  Strings arguments = {};
};

/// A user's script, and how to verify it, as given.
struct Script {
  /// These throw UsageError.
  ScriptCommand parallel() const;
  ScriptCommand one_process() const;

  /// Its result with no verdict yet.
  CaseResult describe(const Request& request) const;

  int world_size = 0;
  Strings command;  ///< The script and its arguments.
  bool is_module = false;
  std::string one_process_script;
  std::string one_process_args;
  int steps = 3;
  double timeout = 120;
  std::string precision;  ///< Empty for the coarsest that the parallel run is seen to use.
  Strings accept;
};

}  // namespace isograd
