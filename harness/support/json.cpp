#include "harness/support/json.hpp"

#include <limits>

#include "harness/support/error.hpp"

namespace isograd {

namespace {

/// Copying and comparing JSON is recursive.
constexpr int deepest_json = 64;

/// From the quote that opens it.
size_t end_of_string(std::string_view text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) at += static_cast<size_t>(text[at] == '\\');
  return at;
}

bool is_colon(std::string_view text) { return trim(text) == ":"; }

}  // namespace

std::string dump(const Json& json, int indent) { return json.dump(indent, ' ', false, Json::error_handler_t::replace); }

Json parse_json(std::string_view text, std::span<const std::string_view> skipped) {
  std::string kept;
  size_t kept_from = 0;
  std::string_view key;
  size_t after_key = 0;
  for (size_t at = 0, depth = 0, skipping_at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      const size_t begin = at + 1;
      at = end_of_string(text, at);
      key = text.substr(begin, at - begin);
      after_key = at + 1;
    } else if (c == '[' || c == '{') {
      if (++depth > deepest_json) fail("it is nested more than {} deep", deepest_json);
      if (skipping_at > 0 || !contains(skipped, std::exchange(key, {}))) continue;
      if (!is_colon(text.substr(after_key, at - after_key))) continue;
      kept += text.substr(kept_from, at + 1 - kept_from);
      kept_from = text.size();
      skipping_at = depth;
    } else if ((c == ']' || c == '}') && depth > 0) {
      if (depth-- != skipping_at) continue;
      kept_from = at;
      skipping_at = 0;
    }
  }
  try {
    return Json::parse(kept.empty() ? text : kept += text.substr(kept_from));
  } catch (const Json::exception& error) {
    fail("{}", printable(std::string(error.what()).substr(0, 300)));
  }
}

Json read_json(const fs::path& path) {
  const std::string text = read_file(path);
  try {
    return parse_json(text);
  } catch (const std::runtime_error& error) {
    fail("{} is not valid JSON: {}", printable(path.string()), error.what());
  }
}

void write_json(const fs::path& path, const Json& json) { write_atomically(path, dump(json) + "\n"); }

double number_or_nan(const Json& json) {
  return json.is_null() ? std::numeric_limits<double>::quiet_NaN() : json.get<double>();
}

}  // namespace isograd
