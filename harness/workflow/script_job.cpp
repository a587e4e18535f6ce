#include "harness/workflow/script_job.hpp"

#include <iostream>

#include "harness/support/system.hpp"

namespace isograd {
namespace {

constexpr const char* pytorch_recorder = "isograd.record";

}  // namespace

ScriptJob::ScriptJob(Driver& driver, const Script& script, CaseResult& result, fs::path trace, Say say)
    : driver_(driver),
      script_(script),
      result_(result),
      trace_(std::move(trace)),
      say_(std::move(say)),
      steps_(script.steps),
      reference_ranks_(std::max(script.baseline_ranks, 1)),
      recorder_(driver.machine.python_problem({pytorch_package()}) && !script.is_launch() ? "isograd.record_jax"
                                                                                          : pytorch_recorder) {
  fs::create_directories(trace_);
  if (!script.is_launch()) first_rank_ = script.parallel();
}

ScriptJob::~ScriptJob() {
  try {
    restore_files("last");
  } catch (const std::runtime_error& error) {
    std::cerr << "isograd: " << error.what() << '\n';
  }
}

void ScriptJob::restore_files(const char* when) const {
  if (!fs::exists(journal()) || fs::is_empty(journal())) return;
  Python python = driver_.machine.programs.python;
  if (first_rank_)
    python.interpreter = first_rank_->interpreter.empty() ? python.interpreter : first_rank_->interpreter;
  Strings command = python.command("isograd.runtime.journal");
  append(command, {journal(), when});
  const Output answer = run_briefly(command);
  if (answer.status == 0) return;
  // The copies must outlive the scratch folder.
  const fs::path kept = driver_.out() / "saved-files";
  fs::rename(journal(), kept);
  fail("the files that the script changed could not all be put back ({}); their copies are in {}",
       printable(split(trim(answer.errors), '\n').back()), quote(kept.string()));
}

RankProgram ScriptJob::program(const Strings& reruns, int steps) const {
  const bool alone = !reruns.empty();
  const bool attaches = script_.is_launch() && !alone;
  const ScriptCommand command =
      attaches ? ScriptCommand{}
               : (alone ? script_.reference(first_rank_.value_or(ScriptCommand{})) : script_.parallel());
  const int world_size = alone ? reference_ranks_ : script_.world_size;
  const Json job = {{"world_size", world_size},
                    {"script", command.script},
                    {"is_module", command.is_module},
                    {"arguments", command.arguments},
                    {"is_derived", script_.is_launch()},
                    {"folder", command.folder},
                    {"trace", trace_.string()},
                    {"journal", journal().string()},
                    {"at", script_.at},
                    {"steps", steps},
                    {"timed_steps", timed_steps_},
                    {"accept", script_.accept},
                    {"reruns", reruns},
                    {"without", without_},
                    {"gpus", std::max(alone ? result_.world_size : script_.world_size, 2)},
                    {"threads", std::min<int>(result_.world_size, driver_.machine.local.cores()) / reference_ranks_},
                    {"claims_gpus", claims_gpus_},
                    {"shares_gpus", driver_.request.devices.share_devices}};
  Python python = driver_.machine.programs.python;
  if (!command.interpreter.empty()) python.interpreter = command.interpreter;
  return {attaches ? script_.launch_words() : python.command(recorder_),
          job,
          world_size,
          driver_.machine.shares_cores(world_size),
          /*pinned=*/false,
          /*is_script=*/true,
          attaches,
          command.variables};
}

std::vector<Json> ScriptJob::launch_parallel() {
  Launch ranks = driver_.launch(program({}, steps_));
  std::vector<Json> endings;
  std::vector<Json> timed;
  std::optional<Json> stop;
  const double started = seconds_now();
  std::optional<double> deadline;
  const auto is_done = [&] {
    stop = ranks.done("stop");
    if (stop) return true;
    if (steps_ == 0) return gather(ranks, "timed-", timed);
    if (!gather(ranks, "", endings)) return false;
    // Only the command's status tells whether a script that has come to its end has ended well.
    if (std::ranges::all_of(endings, [](const Json& ending) { return ending.contains("exits"); }))
      return ranks.ending() == 0;
    // The verdict does not wait long for the timed steps, between which there may be an evaluation.
    deadline = deadline.value_or(seconds_now() + std::max(5.0, seconds_now() - started));
    return gather(ranks, "timed-", timed) || seconds_now() > *deadline;
  };
  std::optional<Finding> trouble = driver_.supervise(ranks, {is_done, [&] { return script_.timeout; }, 0.02});
  late_trouble_ = deadline ? std::exchange(trouble, std::nullopt) : std::nullopt;
  result_.transports = ranks.transports();
  result_.world_size = std::max(ranks.world_size(), 1);
  wants_gpus_ = ranks.done("asks-for-gpus").has_value();
  has_trained_ = std::ranges::any_of(ranks.look(false),
                                     [](const RankState& rank) { return rank.record && rank.record->step >= 0; });
  if (const std::optional<Json> start = ranks.done("start")) first_rank_ = decode<ScriptCommand>(*start);
  ranks.keep_logs(trace_);
  if (stop) stop_for(*stop);
  if (trouble) throw FindingError(explain_trouble(*trouble, ranks, ranks.world_size(), /*alone=*/false));
  fs::create_directories(telemetry_path(trace_).parent_path());
  write_json(telemetry_path(trace_), encode(ranks.telemetry(INFINITY)));
  return endings;
}

std::vector<Json> ScriptJob::launch_reference(const Strings& reruns, int steps) {
  if (first_rank_ && first_rank_->script.empty() && script_.baseline_script.empty())
    throw NoVerdict({Code::NotComparable,
                     "rank 0's Python was given no script or module, so none can be run on one process. Give one "
                     "with --baseline-script."});
  Launch ranks = driver_.launch(program(reruns, steps));
  std::vector<Json> endings;
  std::optional<Json> stop;
  const auto is_done = [&] { return (stop = ranks.done("stop")) || gather(ranks, "", endings); };
  const std::optional<Finding> trouble = driver_.supervise(ranks, {is_done, [&] { return script_.timeout; }, 0.02});
  ranks.keep_logs(trace_ / "one-process");
  if (stop) stop_for(*stop);
  if (trouble) throw FindingError(explain_trouble(*trouble, ranks, ranks.world_size(), /*alone=*/true));
  return endings;
}

void ScriptJob::write_header(const judge::Reruns& reruns) const {
  const Json script = {{"world_size", result_.world_size},
                       {"at", script_.at},
                       {"steps", steps_},
                       {"precision", result_.precision},
                       {"nudge_as", reruns.nudge_as},
                       {"as_split", reruns.as_split},
                       {"accept", script_.accept}};
  write_json(trace::header_path(trace_), encode(trace::Header{.version = 2,
                                                              .config = {},
                                                              .script = std::make_optional(script),
                                                              .device = result_.device,
                                                              .shares_devices = driver_.request.devices.share_devices,
                                                              .shares_cores = result_.oversubscribed}));
}

void ScriptJob::start_afresh() const {
  restore_files("between");
  fs::remove_all(trace_);
  fs::create_directories(trace_);
}

bool ScriptJob::claim_gpus() {
  if (!wants_gpus_ || std::exchange(claims_gpus_, true)) return false;
  result_.config["told_of_gpus"] = true;
  say_("it asked for a GPU and did not train in parallel, so it is now told that there are some");
  start_afresh();
  return true;
}

void ScriptJob::run_parallel() {
  std::vector<Json> endings;
  int steps = 0;
  try {
    endings = launch_parallel();
    steps = common_steps(endings, script_.at, "the script");
  } catch (const FindingError& error) {
    if (has_trained_ || error.finding().code == Code::Hang || !claim_gpus()) throw;
    return run_parallel();
  }
  const auto any = [&](const char* fact) {
    return std::ranges::any_of(endings, [&](const Json& ending) { return ending.at(fact).get<bool>(); });
  };
  // Its path for CPUs may have no wrapper.
  if (!any("communicates") && claim_gpus()) return run_parallel();
  steps_ = steps;
  recorder_ = endings.front().value("recorder", pytorch_recorder);
  endings.front().at("layout").get_to(result_.layout);
  endings.front().at("device").get_to(result_.device);
  endings.front().at("backend").get_to(result_.backend);
  result_.oversubscribed = driver_.machine.shares_cores(result_.world_size) || any("shares_gpu");
  result_.precision = script_.precision;
  for (const std::string& coarsest : script_precisions()) {
    const auto uses = [&](const Json& ending) { return ending.at("precision") == coarsest; };
    if (result_.precision.empty() && std::ranges::any_of(endings, uses)) result_.precision = coarsest;
  }
  for (const Json& ending : endings) skipped_ = std::max(skipped_, ending.at("skipped").get<int>());
  stands_in_ = any("stands_in");
  seen_ = {any("masks"), decode<std::optional<std::string>>(endings.front().at("compression"))};
}

Round ScriptJob::time(int steps) {
  steps_ = 0;
  timed_steps_ = steps;
  claims_gpus_ = result_.config.value("told_of_gpus", false);
  launch_parallel();
  return {trace_, result_.world_size};
}

bool ScriptJob::widen_reference(const Finding& trouble) {
  if (trouble.code != Code::Crash || has_rerun_ || reference_ranks_ > 1 || script_.baseline_ranks > 0) return false;
  if (recorder_ != pytorch_recorder) return false;
  int ranks = 2;
  while (ranks < result_.world_size && result_.world_size % ranks != 0) ++ranks;
  if (ranks >= result_.world_size) return false;
  reference_ranks_ = ranks;
  say_(fmt::format("it does not start on one process, so the reference now runs on {}", ranks));
  return true;
}

void ScriptJob::rerun(const judge::Reruns& reruns) {
  if (!reruns.without.empty()) {
    without_.push_back(reruns.without);
    has_rerun_ = false;
    start_afresh();
    run_parallel();
  }
  // The ranks' weights are taken against those of the last run that had its own.
  const fs::path joined = trace_ / "one-process/joined";
  if (!reruns.as_split.empty() && reruns.as_split.back() == FindingCode(Code::LossWeighting).text() &&
      !fs::exists(joined) && fs::exists(trace_ / "one-process/plain")) {
    fs::rename(trace_ / "one-process/plain", joined);
    for (const fs::directory_entry& file : fs::recursive_directory_iterator(joined)) {
      if (file.path().extension() == ".safetensors") fs::resize_file(file, 0);
    }
  }
  write_header(reruns);
  const int steps = reruns.last_step ? std::max(*reruns.last_step - script_.at, 0) + 1 : steps_;
  std::vector<Json> endings;
  try {
    endings = launch_reference(reruns.names, steps);
  } catch (const FindingError& error) {
    if (!widen_reference(error.finding())) throw;
    endings = launch_reference(reruns.names, steps);
  }
  if (std::exchange(has_rerun_, true)) return;
  seen_.is_grown = endings.front().at("grown").get<bool>();
  seen_.is_joined = reference_ranks_ == 1 && endings.front().at("readers").get<int>() > 1;
  steps_ = common_steps(endings, script_.at, "the one-process run");
  write_header(reruns);
}

std::vector<Finding> ScriptJob::remarks() const {
  std::vector<Finding> remarks;
  if (stands_in_)
    remarks.push_back({Code::RanOnCpu,
                       "the script names CUDA or NCCL, but there is no GPU, so it ran on CPUs and Gloo. Its arithmetic "
                       "is judged, and not a GPU's kernels, streams or memory."});
  if (reference_ranks_ > 1 && script_.baseline_ranks == 0) {
    remarks.push_back(finding_of({Code::ReferenceOnRanks},
                                 "the script does not start on one process, so the reference ran on {}. A mistake that "
                                 "is the same on {} as on {} is not seen.",
                                 reference_ranks_, reference_ranks_, result_.world_size));
  }
  if (late_trouble_) {
    Finding& finding = remarks.emplace_back(*late_trouble_);
    finding.message = "after the judged steps, " + finding.message;
    finding.warning = true;
  }
  if (skipped_ > 0) {
    remarks.push_back(
        finding_of({Code::StepsSkipped},
                   "the loss scaler skipped {}. One process was made to skip the same, and they are not judged.",
                   count_of(skipped_, "optimizer step")));
  }
  if (steps_ < script_.steps)
    remarks.push_back(finding_of({Code::FewerSteps}, "the script ends after {}, so no more were judged.",
                                 count_of(script_.at + steps_, "step")));
  return remarks;
}

}  // namespace isograd
