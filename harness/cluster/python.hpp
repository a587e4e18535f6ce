#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/spec/engines.hpp"
#include "harness/support/fields.hpp"

namespace isograd {

struct PythonFacts {
  /// Whether its PyTorch is this release of LibTorch.
  bool has_release(const std::string& libtorch) const;

  std::map<std::string, std::string> versions;  ///< Its own, and those of the packages that isograd can use.
  std::optional<std::string> problem;           ///< Why it cannot serve, and the fix.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(versions, problem); }
};

/// An interpreter, and isograd's package for it. Nothing has to be installed into the interpreter.
struct Python {
  /// `asked`, or else ISOGRAD_PYTHON, the interpreter of the build, or python3.
  static Python choose(const std::string& asked, const fs::path& packages);

  /// Runs a module of the package.
  std::vector<std::string> command(const std::string& module) const;
  /// A PYTHONPATH with which every interpreter of a user's own command loads isograd's hooks.
  std::string attaching_path() const;
  /// Quick, since it imports no framework.
  PythonFacts probe(const Strings& more_packages = {}) const;
  /// Why it cannot run a script that needs these, by their names on PyPI.
  std::optional<std::string> lacks(const Strings& names) const;
  /// Why it cannot serve code that needs these packages, and the fix.
  std::optional<std::string> problem(const PythonFacts& facts, const std::vector<PythonPackage>& needed) const;

  std::string interpreter;
  fs::path packages;
};

}  // namespace isograd
