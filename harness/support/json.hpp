#pragma once

#include <nlohmann/json.hpp>
#include <span>
#include <string>

#include "harness/support/files.hpp"

namespace isograd {

/// Keeps keys in the order written: matrices expand in that order, and reports read better.
using Json = nlohmann::ordered_json;

/// Invalid UTF-8, as a rank's output may hold, is replaced. A negative indent gives one line.
std::string dump(const Json& json, int indent = -1);
/// For what programs write; people's files go through parse_document. The lists and objects under the `skipped` keys
/// come out empty, and cost next to no time. Throws std::runtime_error, also if the text is nested too deeply.
Json parse_json(std::string_view text, std::span<const std::string_view> skipped = {});
Json read_json(const fs::path& path);
void write_json(const fs::path& path, const Json& json);

/// JSON has no NaN or infinity, and the library writes them as null: read that back as NaN.
double number_or_nan(const Json& json);

}  // namespace isograd
