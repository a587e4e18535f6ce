#include "harness/plan/suite.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "harness/plan/document.hpp"
#include "harness/plan/key_reader.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// A matrix axis named after a key lists that key's values. Any other axis lists objects, each with several keys.
std::vector<Json> axis_choices(const std::string& axis, const Json& values) {
  if (!values.is_array() || values.empty()) {
    refuse("matrix axis ", quote(axis), " is ", quote(dump(values)), ", but must list one value or more; write [...]");
  }
  const bool is_key = std::ranges::count(case_keys(), axis) > 0;
  std::vector<Json> choices;
  for (const Json& value : values) {
    if (!is_key && !value.is_object()) {
      refuse("matrix axis ", quote(axis), " is not a key of a case, and does not list objects; ",
             suggest(axis, case_keys()));
    }
    choices.push_back(is_key ? Json::object({{axis, value}}) : value);
    require_keys(choices.back(), case_keys(), "a case");
  }
  return choices;
}

std::vector<Json> expand_matrix(const Json& base, const Json& matrix) {
  if (!matrix.is_object())
    refuse("matrix is ", quote(dump(matrix)), R"(, but must be an object; write {"layout": [...]})");
  std::vector<Json> combinations = {Json::object()};
  for (const auto& axis : matrix.items()) {
    const std::vector<Json> choices = axis_choices(axis.key(), axis.value());
    if (combinations.size() * choices.size() > most_cases) {
      refuse("the matrix expands to more than ", most_cases, " cases, the limit; split the suite");
    }
    std::vector<Json> wider;
    for (const Json& combination : combinations) {
      for (const Json& choice : choices) {
        wider.push_back(combination);
        for (const auto& item : choice.items()) {
          if (base.contains(item.key()) || combination.contains(item.key())) {
            refuse("the key ", quote(item.key()),
                   " is given twice, by the matrix and beside it or by two axes; keep one");
          }
          wider.back()[item.key()] = item.value();
        }
      }
    }
    combinations = std::move(wider);
  }
  for (Json& combination : combinations) combination.update(base);
  return combinations;
}

void apply_exclusions(std::vector<Json>& combinations, const Json& exclusions) {
  if (!exclusions.is_array()) refuse("exclude is ", quote(dump(exclusions)), ", but must be a list; write [{...}]");
  for (const Json& exclusion : exclusions) {
    require_keys(exclusion, case_keys(), "an exclusion");
    const auto removed = std::erase_if(combinations, [&](const Json& combination) {
      Json merged = combination;
      merged.update(exclusion);
      return merged == combination;
    });
    if (removed == 0)
      refuse("exclusion ", printable(dump(exclusion)), " removes no case of its matrix; correct or remove it");
  }
}

std::vector<Json> expand_entry(const Json& entry) {
  std::vector<std::string> known = case_keys();
  known.insert(known.end(), {"matrix", "exclude"});
  require_keys(entry, known, "a case");
  Json base = entry;
  base.erase("matrix");
  base.erase("exclude");
  std::vector<Json> combinations = expand_matrix(base, entry.value("matrix", Json::object()));
  apply_exclusions(combinations, entry.value("exclude", Json::array()));
  return combinations;
}

class SuiteReader {
 public:
  SuiteReader(const Json& overrides, const fs::path& folder) : overrides_(overrides), folder_(folder) {}

  Suite read(const Json& document) {
    require_keys(document, {"cases", "defaults", "description", "show"}, "a suite");
    KeyReader keys(document);
    suite_.description = keys.text("description", "");
    suite_.show = keys.texts("show");
    const std::vector<std::string> views = {"ranks", "groups", "memory", "speed", "curves"};
    for (const std::string& view : suite_.show) {
      if (std::ranges::count(views, view) == 0)
        refuse("show lists ", quote(view), ", which is not a view; ", suggest(view, views));
    }
    const Json defaults = document.value("defaults", Json::object());
    require_keys(defaults, case_keys(), "\"defaults\"");
    if (!keys.has("cases") || !document["cases"].is_array() || document["cases"].empty()) {
      refuse(R"(it has no list of cases; write "cases": [{"layout": "ddp=2"}])");
    }
    size_t number = 0;
    for (const Json& entry : document["cases"]) {
      ++number;
      try {
        for (const Json& combination : expand_entry(entry)) add(defaults, combination);
      } catch (const UsageError& error) {
        refuse("entry ", number, " of \"cases\": ", error.what());
      }
    }
    return std::move(suite_);
  }

 private:
  void add(Json keys, const Json& combination) {
    if (++expanded_ > most_cases) refuse("the suite has more than ", most_cases, " cases, the limit; split it");
    keys.update(combination);
    if (keys.contains("data") && keys["data"].is_string() && keys["data"] != "synthetic") {
      keys["data"] = (folder_ / keys["data"].get<std::string>()).string();
    }
    for (const Json& overridden : with_overrides(keys, overrides_)) add_case(keys, resolve_case(overridden));
  }

  void add_case(const Json& written, Case c) {
    const auto [earlier, is_new] = seen_.try_emplace(c.id, written, c.config);
    if (is_new) {
      suite_.cases.push_back(std::move(c));
      return;
    }
    // An override can make two different entries one case, which then runs once.
    const bool merged = !overrides_.empty() && earlier->second.first != written && earlier->second.second == c.config;
    if (!merged) refuse("two cases have the id ", quote(c.id), "; remove one, or give one a \"name\"");
  }

  const Json& overrides_;
  const fs::path& folder_;
  Suite suite_;
  size_t expanded_ = 0;
  std::map<std::string, std::pair<Json, Json>> seen_;  ///< By id: the keys as written, and as resolved.
};

}  // namespace

Suite parse_suite(const std::string& name, const std::string& text, const Json& overrides, const fs::path& folder) {
  try {
    Suite suite = SuiteReader(overrides, folder).read(parse_document(text));
    suite.name = name;
    return suite;
  } catch (const UsageError& error) {
    refuse("suite ", quote(name), ": ", error.what());
  }
}

Suite load_suite(const std::string& name, const Json& overrides) {
  std::error_code error;
  if (fs::is_regular_file(name, error) || fs::is_fifo(name, error)) {
    if (fs::is_regular_file(name) && fs::file_size(name) > largest_document) {
      refuse("suite ", quote(name), " is over ", largest_document, " bytes, the limit; write its cases as matrices");
    }
    try {
      return parse_suite(name, read_file(name), overrides, fs::path(name).parent_path());
    } catch (const std::system_error& failure) {
      refuse(failure.what(), "; check the suite's permissions");
    }
  }
  std::vector<std::string> names;
  for (const BuiltinSuite& suite : builtin_suites()) {
    if (suite.name == name) return parse_suite(name, std::string(suite.text), overrides);
    names.emplace_back(suite.name);
  }
  refuse("suite ", quote(name), " is neither a file nor a built-in suite; ", suggest(name, names));
}

void filter_cases(std::vector<Case>& cases, const std::vector<std::string>& globs) {
  if (globs.empty()) return;
  std::erase_if(cases, [&](const Case& c) {
    return std::ranges::none_of(globs,
                                [&](const std::string& glob) { return glob == c.id || glob_matches(glob, c.id); });
  });
}

void shard_cases(std::vector<Case>& cases, const std::string& shard) {
  const std::vector<std::string> sides = split(shard, '/');
  const int64_t index = parse_integer(sides.front()).value_or(0);
  const int64_t count = parse_integer(sides.back()).value_or(0);
  if (sides.size() != 2 || index < 1 || index > count) {
    refuse("--shard is ", quote(shard), ", but takes I/N with I from 1 to N; write --shard 1/4 for the first of four");
  }
  std::vector<size_t> by_size(cases.size());
  std::iota(by_size.begin(), by_size.end(), size_t{0});
  std::ranges::stable_sort(by_size, {}, [&](size_t i) { return cases[i].world_size(); });
  std::vector<size_t> kept;
  for (int64_t turn = 0; turn < std::ssize(by_size); ++turn) {
    if (turn % count == index - 1) kept.push_back(by_size[turn]);
  }
  std::ranges::sort(kept);
  std::vector<Case> mine;
  mine.reserve(kept.size());
  for (const size_t i : kept) mine.push_back(std::move(cases[i]));
  cases = std::move(mine);
}

}  // namespace isograd
