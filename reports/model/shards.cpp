// Finds reports, and merges the shards of one run.

#include <ctime>
#include <iomanip>
#include <set>

#include "harness/support/error.hpp"
#include "reports/model/report.hpp"

namespace isograd {
namespace {

/// A run's folder holds other reports, such as that of bench's gate, which are no runs of their own.
void find_reports(const fs::path& folder, int depth, std::vector<Report>& found) {
  if (fs::exists(folder / "report.json")) {
    found.push_back(read_report(folder / "report.json"));
    return;
  }
  const std::set<fs::path> entries(fs::directory_iterator(folder), {});
  for (const fs::path& entry : entries) {
    if (fs::is_directory(entry)) {
      if (depth > 0 && !entry.filename().string().starts_with('.')) find_reports(entry, depth - 1, found);
    } else if (entry.extension() == ".json" &&
               read_file(entry, 1).substr(0, 64).find("\"schema_version\"") != std::string::npos) {
      found.push_back(read_report(entry));
    }
  }
}

std::vector<Report> reports_at(const std::string& path) {
  std::vector<Report> found;
  try {
    if (!fs::is_directory(path)) return {read_report(path)};
    find_reports(path, 4, found);
  } catch (const std::system_error& error) {
    refuse("{} cannot be read: {}", quote(path), printable(error.what()));
  }
  if (found.empty()) refuse("{} has no report.json in or below it; give the folder that a run wrote", quote(path));
  std::ranges::stable_sort(found, {}, &Report::started);
  return found;
}

double seconds_of(const std::string& time) {
  std::tm parts{};
  std::istringstream(time) >> std::get_time(&parts, "%Y-%m-%dT%H:%M:%S");
  return static_cast<double>(timegm(&parts));
}

/// Index and count; zeros for a report that is no shard, or does not say.
std::pair<int64_t, int64_t> shard_of(const Report& report) {
  const Strings sides = split(report.shard.value_or(""), '/');
  return {parse_integer(sides.front()).value_or(0), parse_integer(sides.back()).value_or(0)};
}

/// The reports of one run.
class Shards {
 public:
  /// `unmarked` lets reports that name no shard be shards, as those of one folder with no case in common are.
  bool takes(const Report& report, bool unmarked) const {
    const Report& first = reports_.front();
    const auto [index, count] = shard_of(report);
    constexpr double half_a_day = 12 * 3600;
    const bool near = report.run_id || std::abs(seconds_of(report.started) - seconds_of(first.started)) < half_a_day;
    if (report.suite != first.suite || report.run_id != first.run_id || count != shard_of(first).second || !near)
      return false;
    if (count > 0 ? indices_.contains(index) : !unmarked) return false;
    return std::ranges::none_of(report.cases, [&](const CaseResult& result) { return ids_.contains(result.id); });
  }

  void add(Report report) {
    indices_.insert(shard_of(report).first);
    for (const CaseResult& result : report.cases) ids_.insert(result.id);
    reports_.push_back(std::move(report));
  }

  Report merge() {
    std::ranges::stable_sort(reports_, {}, shard_of);
    Report whole = std::move(reports_.front());
    if (reports_.size() == 1) return whole;
    const int64_t count = shard_of(whole).second;
    const std::string first = whole.source;
    rebase(whole);
    for (size_t i = 1; i < reports_.size(); ++i) absorb(whole, reports_[i]);
    const Summary sums = std::exchange(whole.summary, Summary::of(whole.results(), whole.summary.selected));
    whole.summary.seconds = sums.seconds;
    whole.summary.stopped = sums.stopped;
    if (std::ssize(reports_) < count) {
      whole.summary.stopped = fmt::format("only {} of its {} shards have a report", reports_.size(), count);
      if (whole.summary.exit_status == ExitStatus::AsExpected) whole.summary.exit_status = ExitStatus::NoVerdict;
    }
    whole.shard.reset();
    whole.source = fmt::format("{} and {}", first, count_of(std::ssize(reports_) - 1, "more shard"));
    return whole;
  }

 private:
  /// A case's folder is given from its own report's.
  static void rebase(Report& report) {
    for (CaseResult& result : report.cases) {
      if (result.folder && fs::is_directory(report.source))
        result.folder = fs::absolute(fs::path(report.source) / *result.folder);
    }
  }

  static void absorb(Report& whole, Report& shard) {
    rebase(shard);
    std::ranges::move(shard.cases, std::back_inserter(whole.cases));
    whole.started = std::min(whole.started, shard.started);
    whole.summary.selected += shard.summary.selected;
    whole.summary.seconds += shard.summary.seconds;
    if (!whole.summary.stopped) whole.summary.stopped = shard.summary.stopped;
    for (const char* key : {"hosts", "devices", "transports"}) {
      for (const Json& item : shard.environment.value(key, Json::array())) {
        Json& known = whole.environment[key];
        if (known.is_array() && !contains(known, item)) known.push_back(item);
      }
    }
  }

  std::vector<Report> reports_;
  std::set<int64_t> indices_;
  std::set<std::string> ids_;
};

}  // namespace

std::vector<Report> read_runs(const Strings& paths) {
  std::vector<Shards> runs;
  // Shards are merged within one folder, and among single reports that are named in a row.
  size_t first_open = 0;
  bool after_folder = false;
  for (const std::string& path : paths) {
    std::vector<Report> reports = reports_at(path);
    const bool is_folder = reports.size() > 1;
    if (std::exchange(after_folder, is_folder) || is_folder) first_open = runs.size();
    for (Report& report : reports) {
      size_t run = runs.size();
      while (run > first_open && !runs[run - 1].takes(report, is_folder)) --run;
      (run > first_open ? runs[run - 1] : runs.emplace_back()).add(std::move(report));
    }
  }
  std::vector<Report> merged;
  for (Shards& run : runs) merged.push_back(run.merge());
  return merged;
}

}  // namespace isograd
