#pragma once

#include "harness/support/fields.hpp"

namespace isograd {

class KeyReader;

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

/// A user's script, and how to verify it, as given. Its methods throw UsageError.
struct Script {
  /// With a whole command, its `script` is the first word that names one, and its arguments are all words.
  ScriptCommand parallel() const;
  /// From how rank 0 was started.
  ScriptCommand reference(ScriptCommand own) const;

  /// Whether `command` starts the ranks itself.
  bool is_launch() const { return world_size == 0; }
  /// The command, in its folder.
  Strings launch_words() const;

  std::string id() const;
  /// With `of_script`, the words before the script are left out, so that two ways to launch it compare.
  std::string workload_hash(bool of_script = false) const;
  /// As options of `isograd verify`.
  Strings options() const;

  int world_size = 0;
  Strings command;     ///< The script and its arguments, or a whole command.
  std::string folder;  ///< Where a command runs. Empty for this process's.
  bool is_module = false;
  std::string baseline_script;
  std::string baseline_args;
  std::string baseline_python;
  int baseline_ranks = 0;  ///< 0 for one, or the fewest on which the script starts.
  int at = 0;
  int steps = 3;
  double timeout = 120;
  std::string precision;  ///< Empty for the coarsest that the parallel run is seen to use.
  Strings accept;
  Strings needs;  ///< Packages that its interpreter must have, by their names on PyPI.
};

const Strings& script_precisions();

/// The keys of a suite's case with a `command`, but for `name` and `expect`.
const Strings& command_keys();
Script read_command(KeyReader& keys);

}  // namespace isograd
