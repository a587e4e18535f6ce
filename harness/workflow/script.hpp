#pragma once

#include "harness/workflow/driver.hpp"

namespace isograd {

struct ScriptCommand {
  std::string script;
  bool is_module = false;
  Strings arguments = {};
  // Of a rank that the user's own command started. Otherwise they are isograd's.
  std::string interpreter = {};
  std::string folder = ".";
  std::map<std::string, std::string> variables = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(script, is_module, arguments, interpreter, folder, variables);
  }
};

/// A user's script, and how to verify it, as given.
struct Script {
  /// These throw UsageError.
  ScriptCommand parallel() const;
  /// From how rank 0 was started.
  ScriptCommand one_process(ScriptCommand own) const;

  /// Whether `command` starts the ranks itself.
  bool is_launch() const { return world_size == 0; }

  /// Its result with no verdict yet.
  CaseResult describe(const Request& request) const;

  int world_size = 0;
  Strings command;  ///< The script and its arguments, or a whole command.
  bool is_module = false;
  std::string one_process_script;
  std::string one_process_args;
  int steps = 3;
  double timeout = 120;
  std::string precision;  ///< Empty for the coarsest that the parallel run is seen to use.
  Strings accept;
};

}  // namespace isograd
