#include "reports/compare/history.hpp"

#include <atomic>
#include <cstring>
#include <future>

#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"
#include "reports/model/shards.hpp"

namespace isograd {
namespace {

/// They are nine tenths of a report.
constexpr std::array<std::string_view, 7> details = {"gradients", "ranks",      "checks", "curve",
                                                     "config",    "unmeasured", "history"};
constexpr std::string_view kept_prefix = "isograd-night-";

/// What some files hold.
struct Found {
  void add(Found other) {
    std::ranges::move(other.shards, std::back_inserter(shards));
    std::ranges::move(other.retold, std::back_inserter(retold));
    record.merge(std::move(other.record));
  }

  std::vector<Night> shards;
  std::vector<Night> retold;  ///< By a comparison.
  Level record;
};

Found read_one(const SavedFile& file) {
  Found found;
  const std::optional<Json> json = file.read(details);
  if (!json) return found;
  const Json format = json->value("format", Json());
  if (format == level_format || file.path.filename() == level_file) {
    found.record = Level::decode(*json, file.path);
  } else if (format == comparison_format) {
    found.retold = Night::of(decode_comparison(*json, file.path), file.path);
  } else {
    found.shards.push_back(Night::of(decode_report(*json, file.path)));
  }
  return found;
}

/// For each list of files. A year of reports is gigabytes, so a few threads share them.
std::vector<Found> read_all(const std::vector<std::vector<SavedFile>>& by_path) {
  std::vector<SavedFile> files;
  for (const std::vector<SavedFile>& some : by_path) append(files, some);
  std::vector<Found> each(files.size());
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> readers;
  for (int thread = 0; thread < std::min(usable_cores(), 4); ++thread) {
    readers.push_back(std::async(std::launch::async, [&] {
      for (size_t index = next++; index < files.size(); index = next++) each[index] = read_one(files[index]);
    }));
  }
  for (std::future<void>& reader : readers) reader.get();
  std::vector<Found> found(by_path.size());
  for (size_t path = 0, index = 0; path < by_path.size(); ++path) {
    for (size_t count = 0; count < by_path[path].size(); ++count) found[path].add(std::move(each[index++]));
  }
  return found;
}

/// Of copies and parts of one run, the fullest stays.
void drop_copies(std::vector<Night>& nights) {
  std::ranges::stable_sort(nights, {}, &Night::time);
  const auto fullness = [](const Night& night) { return std::pair(night.cases.size(), !night.files.empty()); };
  std::vector<Night> kept;
  for (Night& night : nights) {
    const auto copy = std::ranges::find_if(kept, [&](const Night& other) { return other.is_same_run(night); });
    if (copy == kept.end()) {
      kept.push_back(std::move(night));
    } else if (fullness(night) > fullness(*copy)) {
      *copy = std::move(night);
    }
  }
  nights = std::move(kept);
  std::ranges::stable_sort(nights, {}, &Night::time);
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  std::error_code ignored;
  const fs::path way = fs::weakly_canonical(fs::absolute(path), ignored)
                           .lexically_relative(fs::weakly_canonical(fs::absolute(folder), ignored));
  return !way.empty() && *way.begin() != "..";
}

bool has_file_in(const Night& night, const fs::path& path) {
  return std::ranges::any_of(night.files, [&](const fs::path& file) { return is_inside(file, path); });
}

/// "run-#-#" of "run-12-3".
std::string pattern_of(const std::string& name) {
  std::string pattern;
  for (const char c : name) {
    const bool is_digit = std::isdigit(static_cast<unsigned char>(c)) != 0;
    if (!is_digit || !pattern.ends_with('#')) pattern += is_digit ? '#' : c;
  }
  return pattern;
}

/// A folder that is named like the newest run's, comes after it, and has no report.
std::optional<fs::path> dead_night(const fs::path& folder, const Night& newest, const std::set<fs::path>& reports) {
  const std::string own = *newest.files.front().lexically_relative(folder).begin();
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const bool is_later = pattern_of(name) == pattern_of(own) && strverscmp(name.c_str(), own.c_str()) > 0;
    const auto is_there = [&](const fs::path& report) { return is_inside(report, entry); };
    if (is_later && entry.is_directory() && std::ranges::none_of(reports, is_there)) return entry.path();
  }
  return std::nullopt;
}

/// The last path has several runs, so the user has not said which is to be judged. It is the one in `out`, or else the
/// newest, unless something shows that a later one was meant.
size_t choose_judged(const std::vector<Night>& runs, const std::set<fs::path>& reports, const HistoryRequest& request,
                     History& history) {
  const fs::path folder = request.paths.back();
  const fs::path& out = request.out;
  std::error_code ignored;
  if (!out.empty() && !fs::equivalent(out, folder, ignored) &&
      (is_inside(out, folder) || fs::exists(out / "report.json"))) {
    for (size_t index = runs.size(); index-- > 0;) {
      if (has_file_in(runs[index], out)) return index;
    }
    if (fs::exists(out / "report.json")) {
      Night meant = Night::of(read_report(out / "report.json"));
      meant.derive();
      const auto copy = std::ranges::find_if(runs, [&](const Night& run) { return run.is_same_run(meant); });
      if (copy != runs.end()) return static_cast<size_t>(copy - runs.begin());
    }
    history.wrong_run = fmt::format("--out {} has no report of {}", quote(out.string()), quote(folder.string()));
  } else if (const std::optional<fs::path> dead = dead_night(folder, runs.back(), reports)) {
    history.wrong_run = fmt::format("{} has no report", quote(dead->string()));
  }
  return runs.size() - 1;
}

/// A comparison does not say how its runs were measured, so they are taken to be like the judged one.
void assume_like(const Night& judged, Night& retold) {
  std::map<std::string_view, const Observed*> own;
  for (const Observed& c : judged.cases) own[c.id] = &c;
  retold.hardware = judged.hardware;
  for (Observed& c : retold.cases) {
    if (!own.contains(c.id)) continue;
    const Observed& like = *own[c.id];
    c.on_gpus = like.on_gpus;
    c.benched = like.benched;
    c.noise = like.noise;
    if (c.figures.result == like.figures.result) c.cause = like.cause;
  }
}

/// As against the folder of one run, or of its shards.
bool is_history_folder(const fs::path& path, const std::vector<const Night*>& runs, bool may_be_new) {
  if (!fs::is_directory(path)) return !fs::exists(path);
  if (runs.size() != 1 || fs::exists(path / level_file)) return true;
  const Night& run = *runs.front();
  return !fs::exists(path / "report.json") && (may_be_new || (run.files.size() == 1 && !run.shard));
}

std::vector<Found> read_paths(const HistoryRequest& request) {
  std::vector<std::vector<SavedFile>> files;
  for (const std::string& path : request.paths) {
    const bool is_judged = !files.empty() && files.size() + 1 == request.paths.size();
    const bool is_absent = request.may_be_new && files.empty() && request.paths.size() > 1 && !fs::exists(path);
    files.push_back(is_absent ? std::vector<SavedFile>{} : saved_files(path, /*beside_reports=*/!is_judged));
  }
  std::vector<Found> found = read_all(files);
  for (size_t index = 0; index < found.size(); ++index) {
    const bool is_history =
        !found[index].retold.empty() || !found[index].record.from.empty() || (request.may_be_new && index == 0);
    if (found[index].shards.empty() && (!is_history || index + 1 == found.size())) refuse_empty(request.paths[index]);
  }
  return found;
}

std::vector<const Night*> runs_in(const fs::path& folder, std::initializer_list<const std::vector<Night>*> lists) {
  std::vector<const Night*> runs;
  for (const std::vector<Night>* some : lists) {
    for (const Night& night : *some) {
      if (has_file_in(night, folder)) runs.push_back(&night);
    }
  }
  return runs;
}

}  // namespace

History History::read(const HistoryRequest& request) {
  History history;
  std::vector<std::vector<Night>> shards;
  std::vector<Night> retold;
  std::set<fs::path> last_files;
  for (Found& found : read_paths(request)) {
    last_files.clear();
    for (const Night& shard : found.shards) last_files.insert(shard.files.front());
    shards.push_back(std::move(found.shards));
    std::ranges::move(found.retold, std::back_inserter(retold));
    history.record.merge(std::move(found.record));
  }
  std::vector<Night>& nights = history.nights;
  std::vector<Night> last;
  for (std::vector<Night>& group : group_shards(std::move(shards))) {
    Night night = merge_shards(std::move(group));
    night.derive();
    const bool is_last =
        std::ranges::any_of(night.files, [&](const fs::path& file) { return last_files.contains(file); });
    (is_last ? last : nights).push_back(std::move(night));
  }

  const fs::path first = request.paths.front();
  const auto in_first = [&](const Night& night) { return has_file_in(night, first); };
  if (is_history_folder(first, runs_in(first, {&nights, &last}), request.may_be_new)) history.folder = first;

  drop_copies(last);
  const bool is_implied = last.size() > 1 || request.paths.size() == 1;
  const size_t chosen =
      is_implied && fs::is_directory(request.paths.back()) ? choose_judged(last, last_files, request, history) : 0;
  Night& judged = history.judged = std::move(last[chosen]);
  last.erase(last.begin() + static_cast<std::ptrdiff_t>(chosen));
  std::ranges::move(last, std::back_inserter(nights));
  std::optional<std::string> id = is_implied ? current_run_id() : std::nullopt;
  if (!request.run_id.empty()) id = request.run_id;
  if (id && judged.run_id != id)
    history.wrong_run = fmt::format("the run with the id {} has no report here", quote(*id));

  for (Night& night : retold) {
    assume_like(judged, night);
    if (is_implied && night.time > judged.time && !history.wrong_run)
      history.wrong_run = fmt::format("{} is later, and its report is gone", printable(night.source));
    nights.push_back(std::move(night));
  }
  const auto holds_it = [&](const Night& night) {
    return night.is_same_run(judged) && night.cases.size() >= judged.cases.size() && in_first(night);
  };
  history.has_judged = in_first(judged) || std::ranges::any_of(nights, holds_it);
  std::erase_if(nights, [&](const Night& night) { return night.is_same_run(judged); });
  drop_copies(nights);
  // Runs that are named one by one may be set side by side in any order, but a night is judged by those before it.
  if (history.folder) std::erase_if(nights, [&](const Night& night) { return night.time > judged.time; });
  if (request.nights > 0 && nights.size() > request.nights)
    nights.erase(nights.begin(), nights.end() - static_cast<std::ptrdiff_t>(request.nights));
  history.is_aside.resize(nights.size());
  if (!history.folder && history.record.from.empty()) pair_configurations(history);
  return history;
}

Level History::level(double threshold) const {
  Level level = record;
  for (size_t index = 0; index < nights.size(); ++index) {
    if (!is_aside[index]) level.absorb(nights[index], threshold);
  }
  return level;
}

void History::save(Level level, double threshold) const {
  if (!folder || level.from.empty()) return;
  level.trim(threshold);
  fs::create_directories(*folder);
  write_atomically(*folder / level_file, level.text(), Durability::Machine);
}

void History::keep(size_t most) const {
  if (!folder) return;
  fs::create_directories(*folder);
  if (!has_judged) {
    Report report = read_run(judged.files);
    for (CaseResult& result : report.cases) {
      result.verdict = {result.verdict.status, result.verdict.findings, {}, result.verdict.metrics, {}, {}, {}, {}};
      result.folder.reset();
    }
    const std::string text = dump(encode(report)) + '\n';
    std::string name = judged.started;
    std::erase_if(name, [](unsigned char c) { return std::isalnum(c) == 0; });
    write_atomically(*folder / fmt::format("{}{}-{:.8}.json", kept_prefix, name, hash_name(hash_text(text))), text,
                     Durability::Machine);
  }
  std::set<fs::path> kept(fs::directory_iterator(*folder), {});
  std::erase_if(kept, [](const fs::path& path) { return !path.filename().string().starts_with(kept_prefix); });
  for (; kept.size() > most; kept.erase(kept.begin())) fs::remove(*kept.begin());
}

}  // namespace isograd
