#pragma once

#include <map>
#include <string>

#include "harness/support/json.hpp"

namespace isograd {

constexpr size_t largest_document = 4 << 20;

/// JSON that a person wrote. Its keys are in lower case.
struct Document {
  /// Of a path such as "/cases/2/layout", or else of the nearest value that holds it.
  int line(std::string path) const;

  Json root;
  std::map<std::string, int> lines;
};

/// Comments and trailing commas are allowed, and a key given twice is an error. Throws UsageError, whose message starts
/// with the line.
Document parse_document(const std::string& bytes);

}  // namespace isograd
