#pragma once

#include <string>

#include "harness/support/json.hpp"

namespace isograd {

constexpr size_t largest_document = 4 << 20;

/// Parses JSON that a person wrote. Comments are allowed; a key given twice is an error. Throws UsageError.
Json parse_document(const std::string& text);

}  // namespace isograd
