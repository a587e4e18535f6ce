#pragma once

#include <string>
#include <vector>

#include "harness/support/json.hpp"

namespace isograd {

/// A case key that only one engine has.
struct EngineOption {
  std::string key;
  std::vector<std::string> choices = {};  ///< Empty for a switch, which is off unless it is given.
  bool compiles = false;                  ///< When it is on, the first step can take minutes.
};

struct PythonPackage {
  std::string key;  ///< Of its version in a report.
  std::string name;
};
PythonPackage pytorch_package();

/// What isograd knows of a trainer. All other code reads these properties, and names no engine.
struct EngineSpec {
  std::string name;
  std::string python_module = {};      ///< What its ranks run. Empty for isograd-worker.
  std::string reproducer_module = {};  ///< Writes a script that shows a case's fault with no isograd, and runs it.
  std::vector<PythonPackage> packages = {};
  std::string cpu_backend = {};
  double process_bytes = 0;  ///< A process's private memory on a tiny model, with CPU libraries.
  std::vector<EngineOption> options = {};
  std::vector<std::string> faults = {};  ///< Those that can be planted in it, though it follows no plan.

  /// It executes RankPlans. Its traffic and memory are then known beforehand, and faults can be planted in it.
  bool follows_plan = false;
  /// Copies of a gradient are equal to the last bit, even where each tp rank computes its own.
  bool exact_copies = false;
  /// It may use PyTorch's norm() and log_softmax, which lose more than rounding does on a CPU.
  bool lossy_sums = true;
  /// Its Muon works in fp32 or fp64 where the case does. torch.optim.Muon always works in bf16.
  bool wide_muon = false;
  /// Its first step can take minutes, whatever the options.
  bool compiles = false;

  bool needs_python() const { return !python_module.empty(); }
};

/// Those that a case can ask for. The first is the default, and is isograd's own.
const std::vector<EngineSpec>& engines();
std::vector<std::string> engine_names();
/// The keys of all their options.
std::vector<std::string> engine_keys();

/// Any other name is another trainer's, of which nothing is known.
const EngineSpec& engine_named(std::string_view name);

/// Whether a case's keys turn on an option that compiles.
bool is_compiled(const Json& config);

/// Whether one process drives all of a case's devices. An engine that can do so has the option `processes`.
bool is_one_process(const EngineSpec& engine, const Json& config);

/// An engine with the options that a case's keys give it, for tables.
std::string engine_label(const std::string& name, const Json& config);

// A report's "engine" for a user's script, and for a trace that names none.
constexpr const char* script_engine = "script";
constexpr const char* external_engine = "external";

}  // namespace isograd
