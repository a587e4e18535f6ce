#include "reports/model/report.hpp"

#include <set>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

constexpr size_t largest_report = size_t{2} << 30U;
constexpr int deepest = 64;

/// Copying and comparing JSON is recursive.
bool is_shallow(const Json& json, int room) {
  return room > 0 && (!json.is_structured() ||
                      std::ranges::all_of(json, [&](const Json& item) { return is_shallow(item, room - 1); }));
}

void require_sound(const Report& report) {
  if (!report.environment.is_object()) fail("its environment is not an object");
  std::set<std::string> ids;
  for (const CaseResult& result : report.cases) {
    if (!ids.insert(result.id).second) fail("two cases have the id {}", quote(result.id));
    if (!result.config.is_object()) fail("the config of {} is not an object", quote(result.id));
  }
  if (report.summary.finished != std::ssize(report.cases))
    fail("its summary counts {} finished cases, but it has {}", report.summary.finished, report.cases.size());
}

}  // namespace

std::vector<const CaseResult*> Report::results() const {
  std::vector<const CaseResult*> all;
  for (const CaseResult& result : cases) all.push_back(&result);
  return all;
}

Json read_saved(const fs::path& path) {
  try {
    Json json = Json::parse(read_file(path, largest_report));
    if (!json.is_object() || !is_shallow(json, deepest)) fail("it is not an object of isograd's");
    return json;
  } catch (const std::system_error& error) {
    refuse("{}; give a report.json, or a folder with reports", error.what());
  } catch (const std::exception& error) {
    refuse("{} is not a report: {}", quote(path.string()), printable(std::string(error.what()).substr(0, 300)));
  }
}

Report read_report(const fs::path& path) {
  const Json json = read_saved(path);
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
    report.summary.stopped = said.stopped;
    report.summary.seconds = said.seconds;
    report.source = path.filename() == "report.json" && path.has_parent_path() ? path.parent_path() : path;
    return report;
  } catch (const std::exception& error) {
    refuse("{} is damaged: {}", quote(path.string()), printable(error.what()));
  }
}

}  // namespace isograd
