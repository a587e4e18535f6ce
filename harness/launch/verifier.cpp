#include "harness/launch/verifier.hpp"

#include "harness/launch/allocation.hpp"
#include "harness/launch/judge_client.hpp"
#include "harness/support/error.hpp"
#include "reports/report_file.hpp"

namespace isograd {
namespace {

/// The end of a verification before the judge had its say.
class Stopped : public std::runtime_error {
 public:
  Stopped(Status status, const Finding& finding)
      : std::runtime_error(finding.message),
        verdict(std::make_shared<Verdict>(Verdict::without_evidence(status, finding))) {}
  std::shared_ptr<Verdict> verdict;
};

class NoRoom : public std::runtime_error {
 public:
  NoRoom() : std::runtime_error(ReportFile::full_disk) {}
};

bool is_caused_by(const Verdict& verdict, const char* code) {
  return verdict.cause() != nullptr && verdict.cause()->code == code;
}

int steps_of(const Json& ending) { return ending.at("steps").get<int>(); }

Finding idle_finding(const std::vector<int>& idle, int world_size) {
  return {"idle-ranks",
          cat(numbered("rank", idle), " of ", world_size,
              " never called the model, while the others trained without them. "
              "The parallel setting probably has no effect there."),
          idle};
}

/// In a script's terms. Ranks that the others finished without are no hang, but idle.
Stopped explain(Finding finding, const Launch& ranks, int world_size, bool alone) {
  std::vector<int> idle;
  int finished = 0;
  const RankStates states = ranks.look(false);
  for (int rank = 0; rank < world_size; ++rank) {
    const std::optional<Json> ending = ranks.done(rank);
    const std::optional<FlightRecord>& record = states[rank].record;
    finished += static_cast<int>(ending && steps_of(*ending) > 0);
    if (record && record->activity != FlightRecord::Activity::Starting && record->step < 0) idle.push_back(rank);
  }
  if (finding.code == "hang" && finished > 0 && finished + std::ssize(idle) == world_size)
    return {Status::Fail, idle_finding(idle, world_size)};
  constexpr std::string_view usual = "no rank made progress";
  if (finding.message.starts_with(usual)) finding.message.replace(0, usual.size(), "the script made no optimizer step");
  if (alone) {
    finding.message =
        cat("the parallel run ended well, but the one-process run did not. If the script cannot start on one "
            "process, give one that can with --baseline-script. There, ",
            finding.message);
  } else if (finding.details.find("ModuleNotFoundError") != std::string::npos) {
    finding.message =
        "a module is missing; --python picks the interpreter that has the script's packages. There, " + finding.message;
  }
  return {Status::Error, finding};
}

/// Ends the verification for a reason that the recorder has given: a finding, or too little room for the trace.
[[noreturn]] void stop_for(const Json& reason, const VerifyOptions& options) {
  if (reason.contains("needed_bytes")) {
    options.on_stage(cat("its trace needs ", format_bytes(reason.at("needed_bytes").get<double>()), ", but only ",
                         format_bytes(reason.at("free_bytes").get<double>()),
                         " are free; put --out on a larger disk, or lower --steps"));
    throw NoRoom();
  }
  throw Stopped(reason.at("status") == "fail" ? Status::Fail : Status::Error,
                {reason.at("code").get<std::string>(), reason.at("message").get<std::string>(),
                 reason.at("ranks").get<std::vector<int>>()});
}

/// The steps that all ranks made.
int common_steps(const std::vector<Json>& endings, const std::string& who) {
  std::vector<int> idle;
  for (int rank = 0; rank < std::ssize(endings); ++rank) {
    if (!endings[rank].at("called").get<bool>()) idle.push_back(rank);
  }
  const auto [fewest, most] = std::ranges::minmax_element(endings, {}, steps_of);
  if (steps_of(*most) == 0) {
    throw Stopped(
        Status::Error,
        {"no-step", cat(who, " ended with no optimizer step",
                        idle.empty() ? ", though it called a model" : " and no call of a model",
                        ". Check that its arguments make it train. If it updates parameters by hand, put that inside "
                        "`with isograd.step(parameters):`.")});
  }
  if (!idle.empty()) throw Stopped(Status::Fail, idle_finding(idle, static_cast<int>(endings.size())));
  if (steps_of(*fewest) == steps_of(*most)) return steps_of(*most);
  const auto rank = static_cast<int>(fewest - endings.begin());
  throw Stopped(Status::Error, {"uneven-steps",
                                cat("rank ", rank, " ended after ", count_of(steps_of(*fewest), "optimizer step"),
                                    ", while rank ", most - endings.begin(), " made ", steps_of(*most),
                                    ". Give every rank as many batches, or lower --steps."),
                                {rank}});
}

}  // namespace

Verifier::Verifier(const Programs& programs, const Machine& machine, VerifyOptions options, const fs::path& trace)
    : programs_(programs),
      machine_(machine),
      options_(std::move(options)),
      trace_(fs::absolute(trace)),
      scratch_(trace_.parent_path()) {}

std::vector<Json> Verifier::launch(const std::vector<std::string>& reruns, int steps) {
  const bool alone = !reruns.empty();
  const ScriptCommand& command = alone ? options_.alone : options_.parallel;
  const int world_size = alone ? 1 : options_.world_size;
  const Json job = {{"world_size", world_size},       {"script", command.script}, {"is_module", command.is_module},
                    {"arguments", command.arguments}, {"trace", trace_.string()}, {"steps", steps},
                    {"accept", options_.accept},      {"reruns", reruns}};
  Launch ranks(programs_, machine_,
               {programs_.python.command("isograd.verify"), job, world_size, machine_.shares_cores(world_size)},
               scratch_.path());
  for (;; sleep_for(0.02)) {
    if (const std::optional<std::string> signal = interruption()) fail("interrupted by ", *signal);
    // Looked at first: ranks that had finished by then are not the ones in trouble.
    const std::optional<Finding> trouble = ranks.check(options_.timeout);
    std::vector<Json> endings;
    while (std::ssize(endings) < world_size) {
      std::optional<Json> ending = ranks.done(endings.size());
      if (!ending) break;
      endings.push_back(std::move(*ending));
    }
    // Any rank may stop the job, under the number after the last rank's.
    const std::optional<Json> stop = ranks.done(world_size);
    if (std::ssize(endings) < world_size && !trouble && !stop) continue;
    // A script's write may have failed on another disk, and then its traceback is what the user needs.
    if (std::ssize(endings) < world_size && !stop && has_no_room(trace_)) throw NoRoom();
    if (!alone) transports_ = ranks.transports();
    ranks.keep_logs(trace_ / (alone ? "one-process" : "."));
    if (stop) stop_for(*stop, options_);
    if (trouble && std::ssize(endings) < world_size) throw explain(*trouble, ranks, world_size, alone);
    return endings;
  }
}

void Verifier::write_header(const CaseResult& result, int steps, const std::string& nudge_as) const {
  write_json(trace_ / "trace.json", {{"format", "isograd-trace"},
                                     {"version", 1},
                                     {"script",
                                      {{"world_size", options_.world_size},
                                       {"steps", steps},
                                       {"precision", result.precision},
                                       {"nudge_as", nudge_as},
                                       {"accept", options_.accept}}},
                                     {"device", result.device},
                                     {"shares_devices", options_.share_devices},
                                     {"shares_cores", result.oversubscribed}});
}

Verdict Verifier::reach_verdict(CaseResult& result) {
  options_.on_stage(cat("running it on ", options_.world_size, " processes"));
  const std::vector<Json> endings = launch({}, options_.steps);
  int steps = common_steps(endings, "the script");
  const Json& first = endings.front();
  result.layout = first.at("layout").get<std::string>();
  result.device = first.at("device").get<std::string>();
  result.backend = first.at("backend").get<std::string>();
  result.oversubscribed = machine_.shares_cores(options_.world_size);
  result.precision = options_.precision;
  for (const char* coarsest : {"bf16", "fp16", "tf32", "fp32", "fp64"}) {
    const auto uses = [&](const Json& ending) { return ending.at("precision") == coarsest; };
    if (result.precision.empty() && std::ranges::any_of(endings, uses)) result.precision = coarsest;
  }
  write_header(result, steps, result.precision);

  options_.on_stage("running it on one, from the same parameters and from two nudges of them");
  steps = common_steps(launch({"plain", "nudged-up", "nudged-down"}, steps), "the one-process run");
  write_header(result, steps, result.precision);
  JudgeClient judge({programs_.judge, "--serve", scratch_.path() / "quiet.lock"}, scratch_.path() / "judge.log");
  Verdict verdict = judge.await(trace_).verdict;
  if (is_caused_by(verdict, "ill-conditioned") && result.precision != "fp32" && result.precision != "fp64") {
    // In 16 bits the usual nudge can flip many ReLUs. A smaller one only tightens the tolerances, so a pass holds. So
    // does a failure whose cause reproduces the numbers, but a bare mismatch could then be rounding.
    options_.on_stage("running it on one again, from smaller nudges");
    write_header(result, steps, "fp32");
    launch({"nudged-up", "nudged-down"}, steps);
    Verdict tighter = judge.await(trace_).verdict;
    if (!is_caused_by(tighter, "gradient-mismatch") && !is_caused_by(tighter, "forward-mismatch"))
      verdict = std::move(tighter);
  }
  if (is_caused_by(verdict, "gradient-mismatch")) {
    options_.on_stage("running it on parts of the batch, to find the cause");
    const auto cut_short = [&](const std::runtime_error& why) {
      verdict.findings.push_back({.code = "diagnosis-cut-short", .message = why.what(), .warning = true});
    };
    try {
      launch({"last-pass", "first-pass", "first-rank", "last-rank"}, verdict.cause()->step.value_or(0) + 1);
      verdict = judge.await(trace_).verdict;
    } catch (const Stopped& stopped) {
      cut_short(stopped);
    } catch (const NoRoom& no_room) {
      cut_short(no_room);
    }
  }
  const auto skips_of = [](const Json& ending) { return ending.at("skipped").get<int>(); };
  if (const int skipped = skips_of(*std::ranges::max_element(endings, {}, skips_of)); skipped > 0) {
    verdict.findings.push_back({.code = "steps-skipped",
                                .message = cat("GradScaler skipped ", count_of(skipped, "optimizer step"),
                                               ". One process was made to skip the same, and they are not judged."),
                                .warning = true});
  }
  if (steps < options_.steps) {
    verdict.findings.push_back(
        {.code = "fewer-steps",
         .message = cat("the script ends after ", count_of(steps, "step"), ", so no more were judged."),
         .warning = true});
  }
  return verdict;
}

void Verifier::run(CaseResult& result) {
  try {
    result.conclude(reach_verdict(result));
  } catch (const Stopped& stopped) {
    result.conclude(*stopped.verdict);
  }
  review_launch(machine_, options_.world_size, transports_, result);
}

}  // namespace isograd
