#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "harness/spec/case.hpp"

namespace isograd {

struct Suite {
  std::string name;
  std::string description;
  Strings show;  ///< Views to print after the results.
  std::vector<Case> cases;
  std::string shard = {};  ///< "I/N", if these are only a part of its cases.
};

/// `overrides` replaces keys in every case. Relative data paths start at `folder`. Throws UsageError.
Suite parse_suite(const std::string& name, const std::string& text, const Json& overrides, const fs::path& folder = {});

/// A file's path, or else a built-in name. Throws UsageError.
Suite load_suite(const std::string& name, const Json& overrides);

/// Keeps the cases whose id matches one of the globs, or all if there is none, but for those that an exclusion names.
/// Returns the globs that name no case.
Strings filter_cases(std::vector<Case>& cases, const Strings& globs);
/// Whether it is !(GLOB) as a whole.
bool is_exclusion(const std::string& glob);

/// Keeps shard I of N, given as "I/N" and counted from 1. Each shard gets a like share of every world size.
/// Returns "I/N" in its plain form.
std::string shard_cases(std::vector<Case>& cases, const std::string& shard);

struct BuiltinSuite {
  std::string_view name;
  std::string_view text;
};

/// The files under suites/, which the build compiles in.
const std::vector<BuiltinSuite>& builtin_suites();

}  // namespace isograd
