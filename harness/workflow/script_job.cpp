#include "harness/workflow/script_job.hpp"

#include <iostream>

#include "harness/bench/round.hpp"

namespace isograd {
namespace {

int steps_of(const Json& ending) { return ending.at("steps").get<int>(); }

Finding idle_finding(const std::vector<int>& idle, int world_size) {
  return finding_of({Code::IdleRanks, {}, idle},
                    "{} of {} never called the model, while the others trained without them. The parallel setting "
                    "probably has no effect there.",
                    numbered("rank", idle), world_size);
}

/// In a script's terms. Ranks that the others finished without are no hang, but idle.
Finding explain(Finding finding, const Launch& ranks, int world_size, bool alone) {
  std::vector<int> idle;
  int finished = 0;
  const RankStates states = ranks.look(false);
  for (int rank = 0; rank < world_size; ++rank) {
    const std::optional<Json> ending = ranks.done(rank);
    const std::optional<FlightRecord>& record = states[rank].record;
    finished += static_cast<int>(ending && steps_of(*ending) > 0);
    if (record && record->activity != FlightRecord::Activity::Starting && record->step < 0) idle.push_back(rank);
  }
  if (finding.code == Code::Hang && finished > 0 && finished + std::ssize(idle) == world_size)
    return idle_finding(idle, world_size);
  if (alone) {
    finding.message = fmt::format(
        "the parallel run ended well, but the one-process run did not. If the script cannot start on one process, give "
        "one that can with --baseline-script. There, {}",
        finding.message);
  } else if (ranks.failed_of(FlightRecord::Failure::MissingModule)) {
    finding.message =
        "a module is missing; --python picks the interpreter that has the script's packages. There, " + finding.message;
  }
  return finding;
}

/// For a reason that the recorder has given: a finding, or too little room for the trace.
[[noreturn]] void stop_for(const Json& reason) {
  if (!reason.contains("needed_bytes")) {
    const Finding finding{reason.at("code").get<FindingCode>(), reason.at("message"), reason.at("ranks")};
    if (reason.at("status").get<Status>() == Status::Fail) throw FindingError(finding);
    throw NoVerdict(finding);
  }
  std::cerr << fmt::format("its trace needs {}, but only {} are free; put --out on a larger disk, or lower --steps\n",
                           format_bytes(reason.at("needed_bytes")), format_bytes(reason.at("free_bytes")));
  raise_disk_full();
}

/// The steps that all ranks made.
int common_steps(const std::vector<Json>& endings, const std::string& who) {
  std::vector<int> idle;
  for (int rank = 0; rank < std::ssize(endings); ++rank) {
    if (!endings[rank].at("called").get<bool>()) idle.push_back(rank);
  }
  const auto [fewest, most] = std::ranges::minmax_element(endings, {}, steps_of);
  if (steps_of(*most) == 0) {
    throw FindingError(finding_of({Code::NoStep},
                                  "{} ended with no optimizer step{}. Check that its arguments make it train. If it "
                                  "updates parameters by hand, put that inside `with isograd.step(parameters):`.",
                                  who, idle.empty() ? ", though it called a model" : " and no call of a model"));
  }
  if (!idle.empty()) throw FindingError(idle_finding(idle, static_cast<int>(endings.size())));
  if (steps_of(*fewest) == steps_of(*most)) return steps_of(*most);
  const auto rank = static_cast<int>(fewest - endings.begin());
  throw FindingError(
      finding_of({Code::UnevenSteps, {}, {rank}},
                 "rank {} ended after {}, while rank {} made {}. Give every rank as many batches, or lower --steps.",
                 rank, count_of(steps_of(*fewest), "optimizer step"), most - endings.begin(), steps_of(*most)));
}

}  // namespace

ScriptJob::ScriptJob(Driver& driver, const Script& script, CaseResult& result)
    : driver_(driver), script_(script), result_(result), trace_(driver.folder_for(result.id)), steps_(script.steps) {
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
               : (alone ? script_.one_process(first_rank_.value_or(ScriptCommand{})) : script_.parallel());
  const int world_size = alone ? 1 : script_.world_size;
  const Json job = {{"world_size", world_size},        {"script", command.script},
                    {"is_module", command.is_module},  {"arguments", command.arguments},
                    {"folder", command.folder},        {"trace", trace_.string()},
                    {"journal", journal().string()},   {"steps", steps},
                    {"accept", script_.accept},        {"reruns", reruns},
                    {"keeps_dropout", keeps_dropout_}, {"gpus", std::max(script_.world_size, 2)},
                    {"claims_gpus", claims_gpus_}};
  Python python = driver_.machine.programs.python;
  if (!command.interpreter.empty()) python.interpreter = command.interpreter;
  return {attaches ? script_.command : python.command("isograd.record"),
          job,
          world_size,
          driver_.machine.shares_cores(world_size),
          /*pinned=*/false,
          /*is_script=*/true,
          attaches,
          command.variables};
}

std::vector<Json> ScriptJob::launch(const Strings& reruns, int steps) {
  const bool alone = !reruns.empty();
  Launch ranks = driver_.launch(program(reruns, steps));
  std::vector<Json> endings;
  std::optional<Json> stop;
  const auto is_done = [&] {
    for (std::optional<Json> ending; std::ssize(endings) < ranks.world_size() && (ending = ranks.done(endings.size()));)
      endings.push_back(*ending);
    stop = ranks.done("stop");
    const bool all_exit = std::ranges::all_of(endings, [](const Json& ending) { return ending.contains("exits"); });
    return stop ||
           (std::ssize(endings) == ranks.world_size() && !endings.empty() && (!all_exit || ranks.ending() == 0));
  };
  const std::optional<Finding> trouble = driver_.supervise(ranks, {is_done, [&] { return script_.timeout; }, 0.02});
  if (!alone) {
    result_.transports = ranks.transports();
    // Such a script may refuse to start without one.
    wants_gpus_ = ranks.done("asks-for-gpus") && std::ranges::all_of(ranks.look(false), [](const RankState& rank) {
                    return !rank.record || rank.record->step < 0;
                  });
    result_.world_size = std::max(ranks.world_size(), 1);
    const std::optional<Json> start = ranks.done("start");
    if (start && start->at("script").get<std::string>().empty() && script_.one_process_script.empty())
      throw NoVerdict({Code::NotComparable,
                       "rank 0's Python was given no script or module, so none can be run on one process. Give one "
                       "with --baseline-script."});
    if (start) first_rank_ = decode<ScriptCommand>(*start);
  }
  ranks.keep_logs(trace_ / (alone ? "one-process" : "."));
  if (stop) stop_for(*stop);
  if (trouble) throw FindingError(explain(*trouble, ranks, ranks.world_size(), alone));
  if (!alone) {
    fs::create_directories(telemetry_path(trace_).parent_path());
    write_json(telemetry_path(trace_), encode(ranks.telemetry(INFINITY)));
  }
  return endings;
}

void ScriptJob::write_header(const judge::Reruns& reruns) const {
  const Json script = {{"world_size", result_.world_size}, {"steps", steps_},
                       {"precision", result_.precision},   {"nudge_as", reruns.nudge_as},
                       {"as_split", reruns.as_split},      {"accept", script_.accept}};
  write_json(trace::header_path(trace_), encode(trace::Header{.config = {},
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

void ScriptJob::run_parallel() {
  std::vector<Json> endings;
  try {
    endings = launch({}, steps_);
    steps_ = common_steps(endings, "the script");
  } catch (const FindingError& error) {
    if (!wants_gpus_ || error.finding().code == Code::Hang || std::exchange(claims_gpus_, true)) throw;
    std::cerr << "it asked for a GPU and did not train, so it is now told that there are some\n";
    start_afresh();
    run_parallel();
    return;
  }
  endings.front().at("layout").get_to(result_.layout);
  endings.front().at("device").get_to(result_.device);
  endings.front().at("backend").get_to(result_.backend);
  result_.oversubscribed = driver_.machine.shares_cores(result_.world_size);
  result_.precision = script_.precision;
  for (const char* coarsest : {"bf16", "fp16", "tf32", "fp32", "fp64"}) {
    const auto uses = [&](const Json& ending) { return ending.at("precision") == coarsest; };
    if (result_.precision.empty() && std::ranges::any_of(endings, uses)) result_.precision = coarsest;
  }
  for (const Json& ending : endings) skipped_ = std::max(skipped_, ending.at("skipped").get<int>());
  stands_in_ = endings.front().at("stands_in").get<bool>();
  has_masks_ = std::ranges::any_of(endings, [](const Json& ending) { return ending.at("masks").get<bool>(); });
}

void ScriptJob::rerun(const judge::Reruns& reruns) {
  if (reruns.without_dropout) {
    keeps_dropout_ = has_rerun_ = false;
    start_afresh();
    run_parallel();
  }
  // The ranks' weights are taken against those of the last run that had its own.
  if (!reruns.as_split.empty() && reruns.as_split.back() == FindingCode(Code::LossWeighting).text() &&
      !fs::exists(trace_ / "one-process/joined") && fs::exists(trace_ / "one-process/plain"))
    fs::rename(trace_ / "one-process/plain", trace_ / "one-process/joined");
  write_header(reruns);
  const std::vector<Json> endings = launch(reruns.names, reruns.steps.value_or(steps_));
  if (std::exchange(has_rerun_, true)) return;
  is_grown_ = endings.front().at("grown").get<bool>();
  steps_ = common_steps(endings, "the one-process run");
  write_header(reruns);
}

std::vector<Finding> ScriptJob::remarks() const {
  std::vector<Finding> remarks;
  if (stands_in_)
    remarks.push_back({Code::RanOnCpu,
                       "the script names CUDA or NCCL, but there is no GPU, so it ran on CPUs and Gloo. Its arithmetic "
                       "is judged, and not a GPU's kernels, streams or memory."});
  if (skipped_ > 0) {
    remarks.push_back(finding_of(
        {Code::StepsSkipped}, "GradScaler skipped {}. One process was made to skip the same, and they are not judged.",
        count_of(skipped_, "optimizer step")));
  }
  if (steps_ < script_.steps)
    remarks.push_back(
        finding_of({Code::FewerSteps}, "the script ends after {}, so no more were judged.", count_of(steps_, "step")));
  return remarks;
}

}  // namespace isograd
