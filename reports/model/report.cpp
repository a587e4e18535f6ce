#include "reports/model/report.hpp"

#include <ctime>
#include <set>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "reports/model/saved.hpp"
#include "reports/model/shards.hpp"

namespace isograd {
namespace {

void require_sound(const Report& report) {
  if (!report.environment.is_object()) fail("its environment is not an object");
  seconds_of(report.started);
  std::set<std::string_view> ids;
  for (const CaseResult& result : report.cases) {
    if (!ids.insert(result.id).second) fail("two cases have the id {}", quote(result.id));
    if (!result.config.is_object()) fail("the config of {} is not an object", quote(result.id));
  }
  if (report.summary.finished != std::ssize(report.cases))
    fail("its summary counts {} finished cases, but it has {}", report.summary.finished, report.cases.size());
}

/// A case's folder is given from its own report's.
Report merge_reports(std::vector<Report> shards) {
  for (Report& report : shards) {
    for (CaseResult& result : report.cases) {
      if (shards.size() > 1 && result.folder && fs::is_directory(report.source))
        result.folder = fs::absolute(fs::path(report.source) / result.folder.value_or(""));
    }
  }
  return merge_shards(std::move(shards));
}

}  // namespace

std::vector<const CaseResult*> Report::results() const {
  std::vector<const CaseResult*> all;
  for (const CaseResult& result : cases) all.push_back(&result);
  return all;
}

std::optional<std::string> current_run_id() {
  for (const char* name : {"ISOGRAD_RUN_ID", "GITHUB_RUN_ID", "CI_PIPELINE_ID", "SLURM_ARRAY_JOB_ID"}) {
    if (std::optional<std::string> id = environment_variable(name)) return id;
  }
  return std::nullopt;
}

int64_t seconds_of(const std::string& time) {
  std::tm parts{};
  if (strptime(time.c_str(), "%Y-%m-%dT%H:%M:%S", &parts) == nullptr)
    fail("{} is not a time such as 2026-01-31T02:00:00Z", quote(time));
  return timegm(&parts);
}

Report decode_report(const Json& json, const fs::path& path) {
  const Json version = json.value("schema_version", Json());
  if (version.is_null())
    refuse("{} is not a run's report, since it has no schema_version; give a report.json", quote(path.string()));
  if (version != report_schema_version) {
    refuse("{} has schema_version {}, but this isograd reads {}; use the release that wrote it, or a later one",
           quote(path.string()), quote(dump(version)), report_schema_version);
  }
  try {
    auto report = decode<Report>(json);
    require_sound(report);
    // A summary that was edited, or merged by hand, must not say more than its cases do.
    const Summary said = std::exchange(report.summary, Summary::of(report.results(), report.summary.selected));
    if (said.stopped) report.summary.stop(*said.stopped);
    report.summary.seconds = said.seconds;
    report.summary.load = said.load;
    report.source = path.filename() == "report.json" && path.has_parent_path() ? path.parent_path() : path;
    report.files = {path};
    return report;
  } catch (const std::exception& error) {
    refuse("{} is damaged: {}", quote(path.string()), printable(error.what()));
  }
}

Report read_report(const fs::path& path) { return decode_report(read_saved(path), path); }

Report read_run(const std::vector<fs::path>& files) {
  std::vector<Report> shards;
  for (const fs::path& file : files) shards.push_back(read_report(file));
  return merge_reports(std::move(shards));
}

std::vector<Report> read_runs(const Strings& paths) {
  std::vector<std::vector<Report>> by_path;
  for (const std::string& path : paths) {
    std::vector<Report>& reports = by_path.emplace_back();
    for (const SavedFile& file : saved_files(path, /*beside_reports=*/false)) {
      const std::optional<Json> json = file.read();
      if (json && (file.is_named || !json->contains("format"))) reports.push_back(decode_report(*json, file.path));
    }
    if (reports.empty()) refuse_empty(path);
  }
  std::vector<Report> runs;
  for (std::vector<Report>& shards : group_shards(std::move(by_path))) runs.push_back(merge_reports(std::move(shards)));
  return runs;
}

}  // namespace isograd
