#pragma once

#include <vector>

#include "harness/spec/document.hpp"

namespace isograd {

constexpr size_t most_cases = 10000;

/// The keys of one case as a suite writes them.
struct WrittenCase {
  void set(const std::string& key, const Json& value, int line);
  /// Adds the keys of the object at `path`, in place of any that are there.
  void take(const Json& object, const std::string& path, const Document& document);

  Json keys = Json::object();
  std::map<std::string, int> lines;
};

/// Throws UsageError with the line, unless the value at `path` is an object with no keys but these.
void require_keys(const Json& object, const std::string& path, const Document& document,
                  const std::vector<std::string>& known, const std::string& what);

/// How many cases an entry's matrix has before its exclusions, or some number past the limit.
size_t matrix_size(const Json& entry);
/// The cases of the entry at `path`. Throws UsageError with the line.
std::vector<WrittenCase> expand_entry(const Json& entry, const std::string& path, const Document& document);

}  // namespace isograd
