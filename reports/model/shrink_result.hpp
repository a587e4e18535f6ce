#pragma once

#include "harness/support/fields.hpp"

// What `isograd shrink` adds to the result of the case that it ends with.
namespace isograd {

struct Ingredient {
  std::string name;
  std::string without;  ///< What became of the case with less of it.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, without); }
};

struct ShrinkResult {
  std::string from;  ///< The id of the case that it began with.
  int from_world_size = 0;
  std::string finding;
  bool is_minimal = false;
  int trials = 0;
  // Of this case, each in a launch of its own.
  int runs = 0;
  int failures = 0;
  int tries = 1;  ///< How often a smaller case had to lack the finding.
  std::vector<Ingredient> needed = {};
  Strings removed = {};
  std::optional<std::string> script = {};  ///< Its text.
  std::string script_note = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(from, from_world_size, finding, is_minimal, trials, runs, failures, tries, needed, removed, script,
                   script_note);
  }
};

}  // namespace isograd
