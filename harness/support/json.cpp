#include "harness/support/json.hpp"

#include <limits>

#include "harness/support/error.hpp"

namespace isograd {

std::string dump(const Json& json, int indent) { return json.dump(indent, ' ', false, Json::error_handler_t::replace); }

Json read_json(const fs::path& path) {
  try {
    return Json::parse(read_file(path));
  } catch (const Json::exception& error) {
    fail("{} is not valid JSON: {}", printable(path.string()), printable(error.what()));
  }
}

void write_json(const fs::path& path, const Json& json) { write_atomically(path, dump(json) + "\n"); }

double number_or_nan(const Json& json) {
  return json.is_null() ? std::numeric_limits<double>::quiet_NaN() : json.get<double>();
}

}  // namespace isograd
