#include <iostream>

#include "harness/cluster/allocation.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/workflow/script_job.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

/// The parallel run, and then the one-process runs for as long as the judge asks for more.
Verdict reach_verdict(Driver& driver, const Script& script, CaseResult& result) {
  const auto say = [&](const std::string& stage) {
    std::cerr << printable(script.command.front()) << ": " << stage << '\n';
  };
  ScriptJob job(driver, script, result);
  say(script.is_launch() ? "running it" : fmt::format("running it on {} processes", script.world_size));
  job.run_parallel();

  judge::Inquiry inquiry(result.precision, job.has_masks(), script.accept);
  while (const std::optional<judge::Reruns> reruns = inquiry.wanted()) {
    say(reruns->purpose);
    try {
      job.rerun(*reruns);
      inquiry.take(driver.judge_now(job.trace()).first, job.is_grown());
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

}  // namespace

ExitStatus verify_command(const Script& script, const Request& request) {
  CaseResult result = script.describe(request);
  // A command finds its own hosts, and its one-process run stays on this one.
  Request asked = request;
  if (script.is_launch() && environment_variable("SLURM_JOB_NODELIST")) asked.devices.launch.hosts = "localhost";
  const Machine machine = find_machine(asked, std::max(script.world_size, 1), /*needs_python=*/!script.is_launch());
  if (const auto problem = machine.python_problem()) fail("verify needs Python with PyTorch, but {}", *problem);
  Driver driver(machine, request, {"verify", {}, {}, {}}, 1, "unknown");

  driver.run([&] {
    const double started = seconds_now();
    try {
      result.conclude(reach_verdict(driver, script, result));
    } catch (const FindingError& error) {
      Verdict verdict = Verdict::without_evidence(error.finding());
      if (dynamic_cast<const NoVerdict*>(&error) != nullptr) verdict.status = Status::Error;
      result.conclude(verdict);
    }
    if (!script.is_launch()) review_launch(machine, script.world_size, result.transports, result);
    result.seconds = seconds_now() - started;
    driver.report().set_backend(result.backend);
    std::cout << '\n' << checks_table(driver.publish(0, result));
    std::cout << findings_text(driver.report().cases(), driver.out());
  });
  return driver.close();
}

}  // namespace isograd
