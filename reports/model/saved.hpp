#pragma once

#include <optional>

#include "harness/support/json.hpp"

// The files that isograd has written, among whatever else a user keeps with them. All of these throw UsageError.

namespace isograd {

constexpr const char* comparison_format = "isograd-comparison";
constexpr const char* level_format = "isograd-level";
/// Not *.json, which is what scripts prune.
constexpr const char* level_file = "accepted.level";

using SkippedKeys = std::span<const std::string_view>;

/// JSON that isograd wrote, and that a user names.
Json read_saved(const fs::path& path, SkippedKeys skipped = {});

struct SavedFile {
  /// A report, a comparison or a level. Empty for anything else, but a damaged one is refused.
  std::optional<Json> read(SkippedKeys skipped = {}) const;

  fs::path path;
  bool is_named = false;     ///< By the user, or as report.json. It must then be one of ours.
  bool is_in_a_run = false;  ///< A run's folder may be a user's own too.
};

/// The file itself, or those up to four folders below it. Without `beside_reports`, a folder with a report.json has
/// no more to give.
std::vector<SavedFile> saved_files(const fs::path& path, bool beside_reports);

[[noreturn]] void refuse_empty(const std::string& folder);

}  // namespace isograd
