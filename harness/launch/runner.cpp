#include "harness/launch/runner.hpp"

#include <ctime>
#include <iomanip>
#include <iostream>
#include <set>
#include <system_error>

#include "harness/launch/allocation.hpp"
#include "harness/plan/fault_catalog.hpp"
#include "harness/plan/judge_plan.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

constexpr double poll_seconds = 0.01;

/// Free space alone would not tell: a quota does not show in it, and a trace that passed may have gone since the write
/// failed. It is for the launcher and the keepers, which have no record to say so in.
bool ran_out_of_disk(const Launch& ranks, const fs::path& folder) {
  const auto says_so = [](const RankState& rank) { return rank.record && rank.record->disk_full; };
  return std::ranges::any_of(ranks.look(false), says_so) || has_no_room(folder);
}

std::optional<std::string> judge_obstacle(const Machine& machine, const Case& c, const Placement& placement,
                                          const fs::path& folder) {
  const auto lack = [](const std::string& who, int64_t needed, const std::string& what, int64_t had) {
    return cat(who, " about ", format_bytes(static_cast<double>(needed)), ' ', what, " has ",
               format_bytes(static_cast<double>(had)));
  };
  const auto free_in = [](const fs::path& path) { return static_cast<int64_t>(fs::space(path).available); };
  const fs::path spill = spill_folder(folder);
  if (!fs::is_directory(spill))
    refuse("ISOGRAD_SCRATCH is ", quote(spill.string()), ", which is not a folder; make it first");
  const int64_t trace = trace_bytes(c);
  const int64_t beside = spill == folder ? trace : 0;
  const Host& host = machine.local;
  const JudgeRoom room{host.memory_bytes, placement.device != "cpu" ? host.libraries.gpus.front().memory_bytes : 0,
                       free_in(spill) - beside};
  const JudgePlan plan = plan_judge(c, room);
  if (plan.host_bytes > room.host_bytes)
    return lack("its judge needs", plan.host_bytes, "of memory, and this machine", room.host_bytes);
  if (plan.device_bytes > room.device_bytes)
    return lack("its judge needs", plan.device_bytes, "on a GPU, and " + host.libraries.gpus.front().name,
                room.device_bytes);
  if (trace > free_in(folder))
    return lack("its trace takes", trace, "of disk, and the output folder", free_in(folder)) +
           " free; use another --out, or fewer --steps";
  if (plan.disk_bytes <= room.disk_bytes) return std::nullopt;
  return lack("its judge spills", plan.disk_bytes, "to disk, and " + quote(spill.string()), room.disk_bytes) +
         " free beside the trace; set ISOGRAD_SCRATCH to a folder with more";
}

/// Its ranks and the judge may each need most of the machine, so they take turns.
bool is_large(const Case& c) { return trace_bytes(c) > 1'000'000'000; }

std::string activity_of(const Launch& ranks) {
  const std::optional<FlightRecord> record = ranks.look(false).front().record;
  if (!record || record->step < 0) return "the ranks are starting";
  return cat("the ranks are at ", record->timed ? "timed" : "traced", " step ", record->step);
}

/// What the shards of one run have in common.
std::optional<std::string> run_id() {
  for (const char* name : {"ISOGRAD_RUN_ID", "GITHUB_RUN_ID", "CI_PIPELINE_ID", "SLURM_ARRAY_JOB_ID"}) {
    if (std::optional<std::string> id = environment_variable(name)) return id;
  }
  return std::nullopt;
}

}  // namespace

std::function<void(const Case&, const std::string&)> progress_log() {
  return [said_at = seconds_now()](const Case& c, const std::string& activity) mutable {
    if (seconds_now() - said_at < 30) return;
    said_at = seconds_now();
    std::cerr << printable(c.id) << ": " << activity << '\n';
  };
}

std::string reproduce_line(const std::string& command, const Case& c, const RunOptions& options) {
  std::vector<std::string> words = reproduce_arguments(c);
  if (options.devices.device != "auto") words.insert(words.end(), {"--device", options.devices.device});
  if (options.devices.backend != "auto") words.insert(words.end(), {"--backend", options.devices.backend});
  if (options.devices.share_devices) words.emplace_back("--share-devices");
  std::ranges::copy(launch_arguments(options.devices.launch), std::back_inserter(words));
  if (!c.is_native() && !options.python.empty()) words.insert(words.end(), {"--python", options.python});
  std::ranges::transform(words, words.begin(), shell_word);
  return cat(options.command, ' ', command, ' ', join(words, " "));
}

std::vector<std::string> launch_arguments(const LaunchRequest& request) {
  std::vector<std::string> words;
  if (!request.hosts.empty()) words.insert(words.end(), {"--hosts", request.hosts});
  if (!request.launcher.empty()) words.insert(words.end(), {"--launcher", request.launcher});
  return words;
}

int widest_case(const Suite& suite) { return std::ranges::max(suite.cases, {}, &Case::world_size).world_size(); }

std::set<std::string> backends_of(const std::vector<Placement>& placements) {
  std::set<std::string> backends;
  for (const Placement& placement : placements) backends.insert(placement.backend);
  return backends;
}

std::vector<Placement> place_all(const Suite& suite, const Machine& machine, const DeviceRequest& request) {
  std::vector<Placement> placements(suite.cases.size());
  std::ranges::transform(suite.cases, placements.begin(), [&](const Case& c) { return machine.place(request, c); });
  return placements;
}

Runner::Runner(const Suite& suite, std::vector<Placement> placements, const Programs& programs, const Machine& machine,
               RunOptions options)
    : suite_(suite),
      programs_(programs),
      machine_(machine),
      options_(std::move(options)),
      placements_(std::move(placements)),
      report_(options_.out / "report.json", report_head(suite, machine, backends_of(placements_)),
              static_cast<int>(suite.cases.size())) {}

Json report_head(const Suite& suite, const Machine& machine, const std::set<std::string>& backends) {
  const std::time_t now = std::time(nullptr);
  Json environment = machine.describe();
  environment["backend"] = join(backends, "+");
  return {{"started", cat(std::put_time(std::gmtime(&now), "%FT%TZ"))},
          {"suite", suite.name},
          {"shard", suite.shard.empty() ? Json() : Json(suite.shard)},
          {"run_id", encode(run_id())},
          {"environment", environment}};
}

fs::path case_folder(const std::string& id) {
  std::string name = id.substr(0, 150);
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.' && c != '-' && c != '_' && c != '+'; }, '_');
  if (name != id) name += cat('-', std::hex, hash_text(id));
  return fs::path("cases") / name;
}

CaseResult describe_case(const Case& c) {
  CaseResult result;
  result.id = c.id;
  result.engine = c.engine;
  result.model = c.workload.model.name;
  result.layout = c.layout.text();
  result.precision = c.config.at("precision").get<std::string>();
  result.world_size = c.world_size();
  result.expected = Json(c.expect.status).get<Status>();
  result.expected_findings = c.expect.findings;
  result.expected_reason = c.expect.reason;
  result.workload = workload_hash(c);
  result.config = c.config;
  return result;
}

bool Runner::stopping() {
  if (const std::optional<std::string> signal = interruption()) report_.stop("interrupted by " + *signal);
  return report_.stopped();
}

const ReportFile& Runner::run() {
  report_.save();
  try {
    const ScratchFolder scratch(options_.out);
    scratch_ = scratch.path();
    for (size_t index = 0; index < cases_.size(); ++index) waiting_.push_back(index);
    while (!waiting_.empty() && !stopping()) run_batches();
  } catch (const std::exception& error) {
    report_.stop(error);
  }
  judges_.clear();
  std::error_code ignored;
  for (const auto& [index, seconds] : unjudged_) fs::remove_all(options_.out / folder_of(index), ignored);
  fs::remove(options_.out / "cases", ignored);
  report_.save();
  return report_;
}

std::optional<std::string> Runner::obstacle(const Case& c, const Placement& placement) const {
  if (std::optional<std::string> lack = machine_.obstacle(c, placement)) return lack;
  return judge_obstacle(machine_, c, placement, scratch_);
}

void Runner::run_batches() {
  const auto admits = [&](size_t index) {
    const std::optional<std::string> lack = obstacle(cases_[index], placements_[index]);
    if (lack) conclude(index, 0, Verdict::without_evidence(Status::Unsupported, {"unsupported", *lack + "."}));
    return !lack;
  };
  std::map<std::tuple<size_t, std::string, int, bool>, Batch> batches;
  for (const size_t index : std::exchange(waiting_, {})) {
    if (stopping()) return;
    const Case& c = cases_[index];
    if (admits(index))
      batches[{is_large(c) ? index + 1 : 0, c.engine, c.world_size(), has_coarse_matmul(c)}].push_back(index);
  }
  try {
    for (auto& [key, batch] : batches) {
      if (std::get<0>(key) > 0) {
        await_verdicts();
        // The traces of cases that failed may have taken its disk since.
        if (stopping() || !admits(batch.front())) continue;
      }
      while (!batch.empty() && !stopping()) launch(batch);
    }
  } catch (const std::system_error& error) {
    if (!is_disk_full(error)) throw;
    report_.stop(error);
  }
  await_verdicts();
}

void Runner::await_verdicts() {
  // After a full disk the traces that are already whole can still be judged; after a signal there is no time.
  const auto busy = [](const auto& entry) { return !entry.second.idle(); };
  for (; std::ranges::any_of(judges_, busy) && !(stopping() && interruption()); sleep_for(poll_seconds))
    collect_verdicts(true);
}

JudgeClient& Runner::judge_for(const Case& c) {
  const bool coarse = has_coarse_matmul(c);
  std::vector<std::string> command = programs_.command(programs_.judge, coarse);
  command.insert(command.end(), {"--serve", scratch_ / "quiet.lock"});
  const auto progress = [this](size_t index, const std::string& text) {
    options_.on_progress(cases_[index], "judging " + text);
  };
  return judges_.try_emplace(coarse, command, scratch_ / cat("judge-", coarse, ".log"), progress).first->second;
}

void Runner::launch(Batch& batch) {
  const Case& first = cases_[batch.front()];
  std::vector<JobLaunch::Item> items;
  for (const size_t index : batch) {
    items.push_back({&cases_[index], {fs::absolute(options_.out / folder_of(index)), cases_[index].config}});
    fs::remove_all(items.back().job.trace);
    unjudged_.try_emplace(index, 0);
  }
  JudgeClient& judge = judge_for(first);
  JobLaunch job(programs_, machine_, placements_[batch.front()], items, scratch_, /*pinned=*/false);
  options_.on_start(first);
  double case_started = seconds_now();
  const auto on_done = [&](size_t item, const CaseEnding& ending) {
    unjudged_[batch.front()] += ending.seconds;
    if (placements_[batch.front()].backend == "nccl") transports_[batch.front()] = job.ranks().transports();
    if (ending.unsupported) {
      fs::remove_all(items[item].job.trace);
      conclude(batch.front(), 0,
               Verdict::without_evidence(Status::Unsupported, {"unsupported", *ending.unsupported + "."}));
    } else {
      judge.submit(batch.front(), items[item].job.trace);
    }
    batch.pop_front();
    collect_verdicts(false);
    if (!batch.empty()) options_.on_start(suite_.cases[batch.front()]);
    case_started = seconds_now();
  };
  double told_at = 0;
  const auto goes_on = [&] {
    constexpr double quiet_seconds = 10;
    if (seconds_now() > std::max(case_started, told_at) + quiet_seconds && !job.ranks().waits_for_judge()) {
      options_.on_progress(cases_[batch.front()], activity_of(job.ranks()));
      told_at = seconds_now();
    }
    collect_verdicts(job.ranks().waits_for_judge());
    return !stopping();
  };
  const std::optional<Finding> trouble = job.follow({on_done, goes_on}, poll_seconds);
  if (!trouble) return;
  unjudged_[batch.front()] += seconds_now() - case_started;
  // A batch scheduler signals every process of a job, so the ranks may have died of what is stopping the run.
  if (!stopping()) give_up(batch, job.ranks(), *trouble);
}

void Runner::give_up(Batch& batch, const Launch& ranks, const Finding& finding) {
  if (ran_out_of_disk(ranks, options_.out)) {
    report_.stop(ReportFile::full_disk);
    for (const size_t index : batch) fs::remove_all(options_.out / folder_of(index));
    return;
  }
  // Ranks that cannot even start would fail in the same way for each case.
  for (size_t lost = ranks.started() ? 1 : batch.size(); lost > 0; --lost, batch.pop_front()) {
    ranks.keep_logs(options_.out / folder_of(batch.front()));
    conclude(batch.front(), 0, Verdict::without_evidence(Status::Error, finding));
  }
}

void Runner::collect_verdicts(bool awaited) {
  // Judges take turns at one lock, so one that stands still may be waiting for the other.
  const auto busy = std::ranges::count_if(judges_, [](const auto& entry) { return !entry.second.idle(); });
  for (auto& [coarse, judge] : judges_) {
    while (std::optional<JudgeClient::Answer> answer = judge.poll(awaited && busy == 1)) {
      if (!run_again(answer->ticket, answer->seconds, answer->verdict))
        conclude(answer->ticket, answer->seconds, std::move(answer->verdict));
    }
  }
}

bool Runner::run_again(size_t index, double seconds, const Verdict& verdict) {
  const auto doubt = std::ranges::find(verdict.findings, "sketch-undecided", &Finding::code);
  if (doubt == verdict.findings.end() || stopping()) return false;
  Json config = cases_[index].config;
  std::vector<std::string> whole = cases_[index].whole;
  std::ranges::copy(doubt->tensors, std::back_inserter(whole));
  // A subject that does not repeat itself could raise new doubts for ever.
  config["whole"] = cases_[index].whole == suite_.cases[index].whole ? Json(whole) : Json("*");
  Case again = resolve_case(config);
  if (obstacle(again, placements_[index])) return false;
  options_.on_progress(again, cat("running again, since the sketches of ", some_of(doubt->tensors), " cannot decide"));
  fs::remove_all(options_.out / folder_of(index));
  cases_[index] = std::move(again);
  unjudged_[index] += seconds;
  waiting_.push_back(index);
  return true;
}

void Runner::conclude(size_t index, double seconds, Verdict verdict) {
  const Case& c = suite_.cases[index];
  const Placement& placement = placements_[index];
  CaseResult result = describe_case(c);
  result.reproduce = reproduce_line("run", c, options_);
  result.device = placement.device;
  result.backend = placement.backend;
  result.oversubscribed = placement.shares_devices || (placement.device == "cpu" && placement.shares_cores);
  result.seconds = unjudged_[index] + seconds;
  for (Check& check : verdict.checks) {
    if (check.name == "gradients" && cases_[index].whole != c.whole)
      check.note += cat(check.note.empty() ? "" : "; ", "a further run wrote those whole that sketches left in doubt");
  }
  result.conclude(std::move(verdict));
  review_launch(machine_, widest_, transports_[index], result);
  unjudged_.erase(index);

  const fs::path folder = options_.out / folder_of(index);
  if (result.verdict.status == Status::Pass && !options_.keep_traces) fs::remove_all(folder);
  if (fs::exists(folder)) result.folder = folder_of(index);
  options_.on_finish(result);
  report_.add(index, std::move(result));
  report_.save();
}

}  // namespace isograd
