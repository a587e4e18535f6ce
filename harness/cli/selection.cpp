#include <iostream>

#include "harness/cli/commands.hpp"
#include "harness/spec/document.hpp"
#include "harness/spec/fault_catalog.hpp"
#include "harness/spec/key_reader.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// A glob may start with a bracket too.
bool is_list(const std::string& value) {
  const std::string inside = trim(value).starts_with('[') ? trim(trim(value).substr(1)) : "";
  return inside.starts_with('"') || inside == "]";
}

Suite suite_of(const Json& overrides) {
  Suite suite{"command line", {}, {}, {}};
  for (const Json& keys : with_overrides(Json::object(), overrides)) {
    Case c = resolve_case(keys);
    if (std::ranges::count(suite.cases, c.id, &Case::id) == 0) suite.cases.push_back(std::move(c));
  }
  return suite;
}

}  // namespace

Json Selection::overrides() const {
  Json keys = Json::object();
  for (const auto& [key, value] : flags) keys[key] = value;
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) refuse("--set is {}, but takes KEY=VALUE; write --set batch=32", quote(setting));
    const std::string key = lower(trim(setting.substr(0, equals)));
    const std::string value = setting.substr(equals + 1);
    if (keys.contains(key)) refuse("{} is given twice on the command line; keep one", quote(key));
    const bool structured = key == "expect" || ((key == "freeze" || key == "whole") && is_list(value));
    try {
      keys[key] = structured ? parse_document(value).root : Json(value);
    } catch (const UsageError& error) {
      refuse("--set {}: {}", key, error.what());
    }
  }
  if (!command.empty()) keys["command"] = command;
  if (!accept.empty()) keys["accept"] = accept;
  require_keys(keys, case_keys(), "a case");
  return keys;
}

Suite Selection::load() const {
  const Json overrides = this->overrides();
  if (!command.empty() && !suite.empty()) refuse("a suite and a command are both given; keep one");
  const bool one_case = suite.empty() && (overrides.contains("command") || overrides.contains("model") ||
                                          overrides.contains("layout") || overrides.contains("inject"));
  Suite result = one_case ? suite_of(overrides) : load_suite(suite.empty() ? "smoke" : suite, overrides);
  const size_t all = result.cases.size();
  for (const std::string& glob : filter_cases(result.cases, filters)) {
    const std::string idle = fmt::format("--filter {} names no case of {}", quote(glob), quote(result.name));
    // Too many cases pass nothing by mistake, but too few do.
    if (is_exclusion(glob)) std::cerr << "isograd: " << idle << ", so it leaves none out\n";
    if (!is_exclusion(glob) && !result.cases.empty())
      refuse("{}. A filter is a glob over whole ids; --list shows the ids", idle);
  }
  if (!shard.empty()) result.shard = shard_cases(result.cases, shard);
  if (result.cases.empty()) {
    fail(
        "no case is selected, of {} in {}. A filter is a glob over whole ids, such as '*.fp32.*'; --list shows the ids",
        all, quote(result.name));
  }
  for (const Case& c : result.cases) require_fault_applies(c);
  return result;
}

ExitStatus list_command(const Suite& suite) {
  for (const Case& c : suite.cases) std::cout << printable(c.id) << '\n';
  return ExitStatus::AsExpected;
}

}  // namespace isograd
