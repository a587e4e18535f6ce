#include "harness/spec/suite.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "harness/spec/key_reader.hpp"
#include "harness/spec/matrix.hpp"
#include "harness/spec/model_source.hpp"
#include "harness/spec/workload_keys.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

std::string blamed_key(const UsageError& error) {
  const auto* known = dynamic_cast<const KeyError*>(&error);
  return known == nullptr ? "" : known->key();
}

class SuiteReader {
 public:
  SuiteReader(const Document& document, const Json& overrides, const fs::path& folder)
      : document_(document), overrides_(overrides), folder_(folder) {}

  Suite read() {
    const Json& root = document_.root;
    require_keys(root, "", document_, {"cases", "defaults", "description", "show"}, "a suite");
    try {
      read_head(KeyReader(root));
    } catch (const UsageError& error) {
      refuse("line {}: {}", document_.line("/" + blamed_key(error)), error.what());
    }
    const Json defaults = root.value("defaults", Json::object());
    require_keys(defaults, "/defaults", document_, case_keys(), "\"defaults\"");
    defaults_.take(defaults, "/defaults", document_);
    if (!root.contains("cases") || !root["cases"].is_array() || root["cases"].empty())
      refuse(R"(line {}: it has no list of cases; write "cases": [{{"layout": "ddp=2"}}])", document_.line("/cases"));
    // All are expanded before any is resolved, so that a suite past the limits is refused at once.
    for (const auto& [entry, written] : expand(root["cases"])) add(entry, written);
    if (suite_.cases.empty() && overrides_.contains("engine"))
      refuse("all its cases are optional ones of other engines; leave --engine out");
    if (suite_.cases.empty()) refuse("all its cases are optional commands, which take only --steps and --timeout");
    return std::move(suite_);
  }

 private:
  void read_head(KeyReader keys) {
    suite_.description = keys.prose("description");
    const Strings views = {"ranks", "groups", "memory", "speed", "curves"};
    for (const std::string& view : keys.texts("show")) {
      if (!contains(views, suite_.show.emplace_back(lower(trim(view)))))
        blame("show", "show lists {}, which is not a view; {}", quote(view), suggest(view, views));
    }
  }

  std::vector<std::pair<size_t, WrittenCase>> expand(const Json& entries) const {
    std::vector<std::pair<size_t, WrittenCase>> all;
    size_t before_exclusions = 0;
    for (size_t entry = 0; entry < entries.size(); ++entry) {
      const std::string path = fmt::format("/cases/{}", entry);
      for (WrittenCase& written : expand_entry(entries[entry], path, document_))
        all.emplace_back(entry, std::move(written));
      before_exclusions += matrix_size(entries[entry]);
      if (all.size() <= most_cases && before_exclusions <= 10 * most_cases) continue;
      refuse("line {}: by here the suite has more than {}, the limit; split it", document_.line(path),
             all.size() > most_cases ? fmt::format("{} cases", most_cases)
                                     : fmt::format("{} cases before exclusions", 10 * most_cases));
    }
    return all;
  }

  /// A built-in suite's own folder does not exist, but the examples beside it do.
  fs::path in_folder(const fs::path& path) const {
    return folder_.is_absolute() && !fs::exists(folder_) ? (folder_ / path).lexically_normal() : folder_ / path;
  }

  void add(size_t entry, WrittenCase written) {
    Json all = defaults_.keys;
    all.update(written.keys);
    // Commands and engines' cases may share a suite, and each takes the defaults that it can.
    Json keys = Json::object();
    for (const auto& [key, value] : all.items()) {
      if (written.keys.contains(key) || takes_key(all, key)) keys[key] = value;
    }
    if (const Json folder = keys.value("folder", Json("")); takes_key(keys, "folder") && folder.is_string())
      keys["folder"] = in_folder(expand_home(folder.get<std::string>())).string();
    if (keys.contains("data") && keys["data"].is_string() && !is_synthetic(keys["data"].get<std::string>()))
      keys["data"] = (folder_ / keys["data"].get<std::string>()).string();
    if (keys.contains("tokens") && keys["tokens"].is_string())
      keys["tokens"] = (folder_ / expand_home(keys["tokens"].get<std::string>())).string();
    if (keys.contains("model") && keys["model"].is_string())
      keys["model"] = model_from(folder_, keys["model"].get<std::string>());
    try {
      for (const Json& overridden : with_overrides(keys, overrides_)) add_case(keys, resolve_case(overridden));
    } catch (const UsageError& error) {
      written.lines.insert(defaults_.lines.begin(), defaults_.lines.end());
      const std::string key = blamed_key(error);
      const bool is_here = written.lines.contains(key) && !overrides_.contains(key);
      refuse(R"(line {}, for entry {} of "cases": {})",
             is_here ? written.lines[key] : document_.line(fmt::format("/cases/{}", entry)), entry + 1, error.what());
    }
  }

  void add_case(const Json& written, Case c) {
    const auto [earlier, is_new] = seen_.try_emplace(c.id, written, c.config);
    if (is_new) {
      suite_.cases.push_back(std::move(c));
      return;
    }
    // An override can make two different entries one case, which then runs once.
    const bool merged = !overrides_.empty() && earlier->second.first != written && earlier->second.second == c.config;
    if (!merged) refuse(R"(two cases have the id {}; remove one, or give one a "name")", quote(c.id));
  }

  const Document& document_;
  const Json& overrides_;
  const fs::path& folder_;
  Suite suite_;
  WrittenCase defaults_;
  std::map<std::string, std::pair<Json, Json>> seen_;  ///< By id: the keys as written, and as resolved.
};

}  // namespace

Suite parse_suite(const std::string& name, const std::string& text, const Json& overrides, const fs::path& folder) {
  try {
    const Document document = parse_document(text);
    Suite suite = SuiteReader(document, overrides, folder).read();
    suite.name = name;
    return suite;
  } catch (const UsageError& error) {
    refuse("suite {}: {}", quote(name), error.what());
  }
}

Suite load_suite(const std::string& name, const Json& overrides) {
  std::error_code error;
  if (fs::is_regular_file(name, error) || fs::is_fifo(name, error)) {
    try {
      return parse_suite(name, read_file(name, largest_document + 1), overrides, fs::path(name).parent_path());
    } catch (const std::system_error& failure) {
      refuse("{}; check the suite's permissions", failure.what());
    }
  }
  Strings names;
  for (const BuiltinSuite& suite : builtin_suites()) {
    if (suite.name == lower(trim(name)))
      return parse_suite(std::string(suite.name), std::string(suite.text), overrides,
                         (library_folder() / "suites" / suite.name).parent_path());
    names.emplace_back(suite.name);
  }
  refuse("suite {} is neither a file nor a built-in suite; {}", quote(name), suggest(name, names));
}

Strings filter_cases(std::vector<Case>& cases, const Strings& globs) {
  const auto matches = [](const std::string& glob, const Case& c) { return glob == c.id || glob_matches(glob, c.id); };
  Strings wanted;
  Strings exclusions;
  Strings idle;
  for (const std::string& given : globs) {
    const std::string glob = std::ranges::count(cases, given, &Case::id) > 0 ? given : trim(given);
    const bool excludes = is_exclusion(glob);
    (excludes ? exclusions : wanted).push_back(glob);
    if (std::ranges::none_of(cases, [&](const Case& c) { return matches(glob, c) != excludes; })) idle.push_back(glob);
  }
  std::erase_if(cases, [&](const Case& c) {
    const auto takes = [&](const std::string& glob) { return matches(glob, c); };
    return (!wanted.empty() && std::ranges::none_of(wanted, takes)) || !std::ranges::all_of(exclusions, takes);
  });
  return idle;
}

bool is_exclusion(const std::string& glob) {
  int depth = 0;
  const auto closes = [&](char c) { return (depth += static_cast<int>(c == '(') - static_cast<int>(c == ')')) == 0; };
  return glob.starts_with("!(") && std::find_if(glob.begin() + 1, glob.end(), closes) == glob.end() - 1;
}

std::string shard_cases(std::vector<Case>& cases, const std::string& shard) {
  const Strings sides = split(shard, '/');
  const int64_t index = parse_integer(sides.front()).value_or(0);
  const int64_t count = parse_integer(sides.back()).value_or(0);
  if (sides.size() != 2 || index < 1 || index > count) {
    refuse("--shard is {}, but takes I/N with I from 1 to N; write --shard 1/4 for the first of four", quote(shard));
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
  return fmt::format("{}/{}", index, count);
}

}  // namespace isograd
