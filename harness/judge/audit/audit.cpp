#include "harness/judge/audit/audit.hpp"

#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "harness/protocol/audit.hpp"
#include "harness/support/system.hpp"

namespace isograd::judge::audit {
namespace {

/// An older one may still have records on their way.
constexpr size_t most_live_launches = 2;
constexpr size_t most_kept_steps = 16;
constexpr int first_steps = 3;

/// In the order in which each rank wrote them.
std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".json") files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

bool has_input_ended(double seconds) {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  return poll(&input, 1, static_cast<int>(1e3 * seconds)) > 0;
}

/// `saved` is the revision that the file has.
void save_state(const Audit& audit, const fs::path& path, int64_t& saved) {
  try {
    if (audit.revision() != saved) write_json(path, audit.state());
    saved = audit.revision();
  } catch (const std::system_error& error) {
    // It is tried again.
    if (!is_disk_full(error)) throw;
  }
}

}  // namespace

Audit::Audit(Strings accepted, const Json& earlier) : job_{Book(std::move(accepted))}, continues_(!earlier.is_null()) {
  if (continues_) job_.saves = decode<Saves>(earlier.at("saves"));
  job_.book.explain("resume", "no save of an audited run was loaded");
}

Launch& Audit::launch_of(const Sender& sender, double now) {
  for (Launch& launch : live_) {
    if (launch.has(sender)) return launch;
  }
  if (!live_.empty() && live_.back().has_room_for(sender)) return live_.back();
  if (live_.size() > 1 && live_.front().has_room_for(sender) && sender.number == 0) return live_.front();
  // A restart's saves must be known before its load is judged.
  for (Launch& launch : live_) {
    if (sender.is_restart || live_.size() == most_live_launches) launch.judge(now, /*is_over=*/true, job_);
    if (!sender.is_restart) break;
  }
  const int first_step = live_.empty() ? 0 : live_.back().next_first_step();
  if (live_.size() == most_live_launches) live_.pop_front();
  kept_changes_ += std::ssize(std::exchange(kept_, {}));
  const bool continues = std::exchange(continues_, false) || sender.is_restart;
  return live_.emplace_back(sender, launches_++, first_step, continues, now);
}

/// Each host chooses alike: the first steps, and those that the most ranks check.
void Audit::keep(const Json& file) {
  for (const Json& record : file.at("records")) {
    if (record.at("kind") != "check") continue;
    const int step = record.at("step").get<int>();
    const std::pair key(step < first_steps ? std::numeric_limits<int>::max() : record.at("level").get<int>(), step);
    if (kept_.size() == most_kept_steps && key < kept_.begin()->first) continue;
    kept_[key].emplace_back(encode(decode<Sender>(file)))["records"] = Json::array({record});
    ++kept_changes_;
    if (kept_.size() > most_kept_steps) kept_.erase(kept_.begin());
  }
}

void Audit::take(const Json& file, double now) {
  const auto sender = decode<Sender>(file);
  Launch& launch = launch_of(sender, now);
  launch.take(sender, file.at("records"), now, job_);
  if (launch.is_partial()) return keep(file);
  kept_changes_ += std::ssize(std::exchange(kept_, {}));
}

void Audit::judge(double now, bool is_over) {
  for (Launch& launch : live_) launch.judge(now, is_over, job_);
}

CaseResult Audit::result() const {
  CaseResult result;
  result.layout = result.precision = result.device = result.backend = "unknown";
  result.world_size = 1;
  result.verdict = job_.book.verdict();
  AuditResult& audit = result.audit.emplace();
  audit.launches = launches_;
  audit.checked_steps = job_.checked_steps;
  audit.has_checked = job_.book.has_checked_numbers();
  audit.timeline = job_.timeline.points();
  if (!live_.empty()) {
    audit.steps = live_.back().next_first_step();
    live_.back().describe(result, audit);
  }
  Metrics& metrics = result.verdict.metrics;
  metrics.step_seconds = job_.timeline.step_seconds();
  if (metrics.step_seconds && metrics.samples_per_step)
    metrics.tokens_per_second = *metrics.samples_per_step / metrics.step_seconds->median;
  return result;
}

Json Audit::state() const {
  std::vector<Json> files;
  for (const auto& [key, ranks] : kept_) append(files, ranks);
  return {{"format", audit_state_format}, {"version", 1}, {"saves", encode(job_.saves)}, {"files", files}};
}

void follow(const fs::path& folder) {
  // A scheduler signals every process of a job, and the job's last records are still to come.
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})
    static_cast<void>(std::signal(number, SIG_IGN));
  const auto settings = decode<AuditSettings>(read_json(AuditFolder{folder}.settings()));
  Audit audit(settings.accept, settings.resumes.empty() ? Json() : read_json(settings.resumes));
  Throttle saving(5);
  std::string said;
  int64_t saved = -1;
  for (bool is_over = false; !is_over;) {
    is_over = has_input_ended(0.5);
    refresh_folder(folder);
    const std::vector<fs::path> files = files_in(folder);
    for (const fs::path& path : files) {
      std::error_code ignored;
      // Its rank may have just removed it, as too old.
      if (fs::exists(path, ignored)) audit.take(read_json(path), seconds_now());
      fs::remove(path, ignored);
    }
    audit.judge(seconds_now(), is_over);
    const bool is_due = is_over || saving.is_due();
    if (is_due) save_state(audit, settings.state, saved);
    if (files.empty() && !is_due && !said.empty()) continue;
    if (std::string line = dump(encode(audit.result())); line != said)
      std::cout << (said = std::move(line)) << '\n' << std::flush;
  }
}

CaseResult merge(const Strings& states, const Strings& accepted) {
  std::multimap<int, Json> files;
  for (const std::string& path : states) {
    const Json state = read_json(path);
    for (const Json& file : state.at("files")) files.emplace(file.at("records").at(0).at("step").get<int>(), file);
  }
  Audit audit(accepted, Json());
  std::map<int, int64_t> numbers;
  for (auto& [step, file] : files) {
    file["number"] = numbers[file.at("rank").get<int>()]++;
    audit.take(file, 0);
  }
  audit.judge(0, /*is_over=*/true);
  return audit.result();
}

}  // namespace isograd::judge::audit
