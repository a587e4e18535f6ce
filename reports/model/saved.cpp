#include "reports/model/saved.hpp"

#include <set>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

constexpr size_t largest_report = size_t{2} << 30U;

bool has_our_words(const std::string& text) {
  return std::ranges::any_of(std::array{"\"schema_version\"", comparison_format, level_format},
                             [&](const char* word) { return text.find(word) != std::string::npos; });
}

bool starts_like_json(const fs::path& path) {
  try {
    return trim(plain_text(read_file(path, 1).substr(0, 64))).starts_with('{');
  } catch (const UsageError&) {
    return false;
  }
}

void find_files(const fs::path& folder, int depth, bool beside_reports, bool is_in_a_run,
                std::vector<SavedFile>& found) {
  const bool is_run = fs::exists(fs::symlink_status(folder / "report.json"));
  if (is_run) found.push_back({folder / "report.json", /*is_named=*/true});
  if (is_run && !beside_reports) return;
  // What a run has beside its report is no run of its own, even the report of bench's gate.
  constexpr std::array of_a_run = {"report.json", "comparison.json", "cases", "gate", "timelines"};
  for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    const std::string name = entry.filename();
    if (name.starts_with('.') || name.ends_with(".partial") || (is_run && contains(of_a_run, name))) continue;
    if (fs::is_directory(entry)) {
      if (depth > 0) find_files(entry, depth - 1, beside_reports, is_in_a_run || is_run, found);
    } else if (fs::is_regular_file(entry) || (!fs::exists(entry) && entry.extension() == ".json")) {
      found.push_back({entry, name == level_file, is_in_a_run || is_run});
    }
  }
}

}  // namespace

Json read_saved(const fs::path& path, SkippedKeys skipped) {
  try {
    Json json = parse_json(plain_text(read_file(path, largest_report)), skipped);
    if (!json.is_object() || json.empty()) fail("it is not an object of isograd's");
    return json;
  } catch (const std::system_error& error) {
    refuse("{}; give a report.json, or a folder with reports", error.what());
  } catch (const std::runtime_error& error) {
    refuse("{} is not a report: {}", quote(path.string()), error.what());
  }
}

std::optional<Json> SavedFile::read(SkippedKeys skipped) const {
  if (is_named) return std::make_optional(read_saved(path, skipped));
  const bool says_json = path.filename().string().find(".json") != std::string::npos;
  try {
    if (!says_json && !starts_like_json(path)) return std::nullopt;
    Json json = read_saved(path, skipped);
    const Json format = json.value("format", Json());
    const bool is_report = json.contains("schema_version") || (json.contains("summary") && json.contains("cases"));
    if (is_report || format == comparison_format || format == level_format) return std::make_optional(std::move(json));
  } catch (const UsageError& error) {
    if ((says_json && !is_in_a_run) || has_our_words(read_file(path, largest_report)))
      refuse("{}. Restore it, or take it out of the folder", error.what());
  } catch (const std::system_error& error) {
    refuse("{}", error.what());
  }
  return std::nullopt;
}

std::vector<SavedFile> saved_files(const fs::path& path, bool beside_reports) {
  std::vector<SavedFile> found;
  try {
    if (!fs::is_directory(path)) return {{path, /*is_named=*/true}};
    find_files(path, 4, beside_reports, /*is_in_a_run=*/false, found);
  } catch (const std::system_error& error) {
    refuse("{} cannot be read: {}", quote(path.string()), printable(error.what()));
  }
  return found;
}

void refuse_empty(const std::string& folder) {
  refuse("{} has no report.json in or below it; give the folder that a run wrote", quote(folder));
}

}  // namespace isograd
