#pragma once

#include "reports/model/result.hpp"

namespace isograd {

/// What a report says of its run as a whole.
struct RunHead {
  int schema_version = report_schema_version;
  std::string started;
  std::string suite;
  std::optional<std::string> shard;  ///< "I/N".
  std::optional<std::string> run_id;
  Json environment;
  Summary summary;
  std::string source;           ///< Where it was read, as the user named it.
  std::vector<fs::path> files;  ///< One for each shard.

  /// Whether every selected case of every shard is there.
  bool is_whole() const { return !summary.stopped && summary.finished == summary.selected; }
};

/// A report as it is read back. It may be several shards' in one.
struct Report : RunHead {
  std::vector<CaseResult> cases;

  std::vector<const CaseResult*> results() const;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(schema_version, started, suite, shard, run_id, environment, summary, cases);
  }
};

/// What the shards of the run that this process belongs to have in common.
std::optional<std::string> current_run_id();
/// Of a time such as `started`, since 1970.
int64_t seconds_of(const std::string& time);

// These throw UsageError.
Report decode_report(const Json& json, const fs::path& path);
Report read_report(const fs::path& path);
/// From the reports of its shards.
Report read_run(const std::vector<fs::path>& files);
/// Each path is a report, or a folder with reports below it. The shards of one run become one report.
std::vector<Report> read_runs(const Strings& paths);

}  // namespace isograd
