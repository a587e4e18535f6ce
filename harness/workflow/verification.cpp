#include "harness/workflow/verification.hpp"

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/workflow/script_job.hpp"

namespace isograd {
namespace {

Verdict reach_verdict(Driver& driver, const Script& script, CaseResult& result, const ScriptJob::Say& say) {
  ScriptJob job(driver, script, result, driver.folder_for(result.id), say);
  say(script.is_launch() ? "running it" : fmt::format("running it on {} processes", script.world_size));
  job.run_parallel();

  judge::Inquiry inquiry(result.precision, script.accept);
  while (const std::optional<judge::Reruns> reruns = inquiry.wanted()) {
    say(reruns->purpose);
    try {
      job.rerun(*reruns);
      inquiry.take(driver.judge_now(job.trace()).first, job.seen());
    } catch (const std::runtime_error& error) {
      if (!inquiry.do_without(ReportFile::reason_for(error))) throw;
    }
  }
  Verdict verdict = inquiry.verdict();
  append(verdict.findings, job.remarks());
  // It holds the user's training data.
  if (verdict.status == Status::Pass) fs::remove_all(job.trace() / "replay");
  return verdict;
}

Strings reproduce_words(const Script& script, const Request& request) {
  Strings words = script.is_launch() ? Strings{} : Strings{"-n", std::to_string(script.world_size)};
  append(words, script.options());
  if (!script.is_launch() && !request.python.empty()) words.push_back("--python=" + request.python);
  if (!script.is_launch()) request.devices.launch.add_to(words);
  if (request.devices.share_devices) words.emplace_back("--share-devices");
  if (script.is_module) words.emplace_back("-m");
  if (script.is_launch()) words.emplace_back("--");
  append(words, script.launch_words());
  return words;
}

}  // namespace

Strings meant_differences() {
  Strings codes;
  for (const Code code : {Code::BatchNorm, Code::CompressedGradients, Code::CoupledSamples, Code::ExcessTraffic,
                          Code::LossWeighting, Code::LrScaled, Code::RepeatedSamples, Code::SharedNoise})
    codes.push_back(FindingCode(code).text());
  return codes;
}

CaseResult describe_script(const Script& script, const Request& request) {
  for (const std::string& code : script.accept) {
    if (!contains(meant_differences(), code))
      refuse("accept lists {}, which cannot be accepted; {}", quote(code), suggest(code, meant_differences()));
  }
  const ScriptCommand own = script.parallel();
  const ScriptCommand alone = script.reference(own);
  CaseResult result;
  result.engine = script_engine;
  result.model = own.is_module ? own.script : fs::path(own.script).filename().string();
  result.id = script.id();
  result.layout = result.precision = result.device = result.backend = "unknown";
  result.world_size = std::max(script.world_size, 1);
  result.config = {{"script", own.script},
                   {"arguments", own.arguments},
                   {"baseline_script", alone.script},
                   {"baseline_arguments", alone.arguments},
                   {"steps", script.steps},
                   {"accept", script.accept},
                   {"timeout", script.timeout}};
  if (script.at > 0) result.config["at"] = script.at;
  if (script.baseline_ranks > 0) result.config["baseline_ranks"] = script.baseline_ranks;
  if (!script.baseline_python.empty()) result.config["baseline_python"] = script.baseline_python;
  result.workload = script.workload_hash();
  Strings words = {"verify"};
  append(words, reproduce_words(script, request));
  result.reproduce = command_line(request.output, words);
  return result;
}

void verify_script(Driver& driver, const Script& script, CaseResult& result,
                   const std::function<void(const std::string&)>& say) {
  const double started = seconds_now();
  try {
    result.conclude(reach_verdict(driver, script, result, say));
  } catch (const FindingError& error) {
    Verdict verdict = Verdict::without_evidence(error.finding());
    if (dynamic_cast<const NoVerdict*>(&error) != nullptr) verdict.status = Status::Error;
    result.conclude(verdict);
  }
  result.seconds = seconds_now() - started;
}

}  // namespace isograd
