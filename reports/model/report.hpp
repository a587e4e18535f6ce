#pragma once

#include "reports/model/result.hpp"

namespace isograd {

/// A report as it is read back. It may be several shards' in one.
struct Report {
  int schema_version = report_schema_version;
  std::string started;
  std::string suite;
  std::optional<std::string> shard;  ///< "I/N".
  std::optional<std::string> run_id;
  Json environment;
  Summary summary;
  std::vector<CaseResult> cases;
  std::string source;  ///< Where it was read, as the user named it.

  std::vector<const CaseResult*> results() const;
  /// Whether every selected case of every shard is there.
  bool is_whole() const { return !summary.stopped && summary.finished == summary.selected; }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(schema_version, started, suite, shard, run_id, environment, summary, cases);
  }
};

/// JSON that isograd wrote, and that a user names. Throws UsageError.
Json read_saved(const fs::path& path);
/// Throws UsageError.
Report read_report(const fs::path& path);

/// Each path is a report, or a folder with reports anywhere below it, which are taken in the order in which they
/// started. The shards of one run become one report. Throws UsageError.
std::vector<Report> read_runs(const Strings& paths);

}  // namespace isograd
