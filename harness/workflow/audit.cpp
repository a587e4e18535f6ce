#include <unistd.h>

#include "harness/spec/key_reader.hpp"
#include "harness/support/error.hpp"
#include "harness/workflow/audit_run.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

CaseResult describe_audit(const AuditArguments& arguments) {
  if (const std::string& first = arguments.command.front(); first.ends_with(".py") && access(first.c_str(), X_OK) != 0)
    refuse("{} is a script; give the whole command that starts it, such as python {}", quote(first), printable(first));
  Script script;
  script.command = arguments.command;
  const ScriptCommand own = script.parallel();
  CaseResult result;
  result.id = script.id();
  result.id.replace(result.id.rfind('.') + 1, std::string::npos, "audit");
  result.engine = script_engine;
  result.model = own.is_module ? own.script : fs::path(own.script).filename().string();
  result.layout = result.precision = result.device = result.backend = "unknown";
  result.world_size = 1;
  result.workload = script.workload_hash(/*of_script=*/true);
  const auto named = std::ranges::find(own.arguments, own.script);
  result.config = {
      {"script", own.script},
      {"arguments", named == own.arguments.end() ? own.arguments : Strings(named + 1, own.arguments.end())},
      {"accept", arguments.accept},
      {"overhead", arguments.overhead}};
  Strings words = {"audit"};
  for (const std::string& code : arguments.accept) words.push_back("--accept=" + code);
  words.emplace_back("--");
  append(words, arguments.command);
  result.reproduce = command_line(arguments.output, words);
  return result;
}

void require_acceptable(const Strings& accept) {
  Strings codes;
  for (const FindingKind& kind : finding_catalogue()) {
    if (kind.severity == Severity::Fail) codes.emplace_back(kind.code);
  }
  for (const std::string& code : accept) {
    if (!contains(codes, code))
      refuse("--accept {} is no finding that fails a job; {}", quote(code), suggest(code, codes));
  }
}

/// Empty with no such option.
fs::path state_to_resume(const std::string& given) {
  if (given.empty()) return {};
  std::error_code ignored;
  for (const fs::path folder : {for_this_task({given, false, ""}).out, given}) {
    if (fs::is_regular_file(folder / audit_state_file, ignored)) return fs::absolute(folder / audit_state_file);
  }
  refuse("--resumes {} has no {}; give the --out of an earlier audit", quote(given), audit_state_file);
}

/// Slurm starts the same command again, so this run continues the one in its own folder.
bool is_requeued(const fs::path& out) {
  return parse_integer(environment_variable("SLURM_RESTART_COUNT").value_or("")) > 0 && !out.empty() &&
         fs::exists(out / "report.json");
}

std::vector<Finding> mistakes_in(const fs::path& report) {
  std::vector<Finding> findings;
  for (const CaseResult& result : read_report(report).cases) {
    std::ranges::copy_if(result.verdict.findings, std::back_inserter(findings),
                         [](const Finding& finding) { return finding.code.severity() == Severity::Fail; });
  }
  for (Finding& finding : findings) finding.message.insert(0, "before a requeue, ");
  return findings;
}

}  // namespace

int audit_command(const AuditArguments& arguments) {
  AuditSettings settings{
      parse_share("--overhead", arguments.overhead), arguments.accept, {}, state_to_resume(arguments.resumes)};
  for (const char* name : launcher_variables) settings.launchers[name] = environment_variable(name).value_or("");
  require_acceptable(arguments.accept);
  CaseResult described = describe_audit(arguments);
  Request request{for_this_task(arguments.output)};
  if (const fs::path out = request.output.out; is_requeued(out)) {
    described.verdict.findings = mistakes_in(out / "report.json");
    request.output.overwrite = true;
    if (fs::exists(out / audit_state_file)) settings.resumes = fs::absolute(out / audit_state_file);
  }
  // The job finds its own hosts.
  if (environment_variable("SLURM_JOB_NODELIST")) request.devices.launch.hosts = "localhost";
  const Machine machine = find_machine(request, 1, /*needs_python=*/false);
  Driver driver(machine, request, {"audit", {}, {}, {}}, 1, "unknown");

  int status = 0;
  std::exception_ptr refusal;
  driver.run([&] {
    const AuditFolder folder{fs::absolute(driver.scratch())};
    settings.state = fs::absolute(driver.out() / audit_state_file);
    write_json(folder.settings(), encode(settings));
    try {
      status = AuditRun(driver, arguments, folder, described).run();
    } catch (const UsageError&) {
      refusal = std::current_exception();
      throw;
    }
    const Results results = driver.report().cases();
    for (const CaseResult* result : results) std::cerr << '\n' << checks_table(*result);
    std::cerr << findings_text(results, driver.out());
  });
  if (refusal) {
    fs::remove(driver.report().path());
    std::rethrow_exception(refusal);
  }
  const ExitStatus own = driver.close(std::cerr);
  return status != 0 ? status : static_cast<int>(own);
}

}  // namespace isograd
