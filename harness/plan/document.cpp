#include "harness/plan/document.hpp"

#include <set>
#include <vector>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// The library's message without its code, as in "line 3, column 5: syntax error ...".
std::string describe(const Json::exception& error) {
  std::string message = error.what();
  const size_t place = message.find("line ");
  message.erase(0, place != std::string::npos ? place : message.find("] ") + 2);
  return printable(message.substr(0, 300));
}

}  // namespace

Json parse_document(const std::string& text) {
  constexpr int deepest = 16;
  constexpr size_t most_keys = 256;
  std::vector<std::set<std::string>> open_objects;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > deepest) refuse("values are nested more than ", deepest, " deep; flatten them");
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event != Json::parse_event_t::key) return true;
    const auto& key = parsed.get_ref<const std::string&>();
    if (!open_objects.back().insert(key).second)
      refuse("the key ", quote(key), " is given twice in one object; keep one");
    if (open_objects.back().size() > most_keys)
      refuse("an object has over ", most_keys, " keys; see docs/suites.md for those that exist");
    return true;
  };
  try {
    return Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    refuse(describe(error), ". A suite is JSON, with // and /* */ comments allowed; correct the text there");
  }
}

}  // namespace isograd
