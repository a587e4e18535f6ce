// The commands for other trainers: `export` gives them a case, and `check` judges the traces that they write.

#include <unistd.h>

#include <iostream>

#include "harness/cli/output.hpp"
#include "harness/launch/runner.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "reports/terminal.hpp"

namespace isograd {
namespace {

CaseResult describe_header(const fs::path& trace, const Json& header) {
  if (header.value("format", "") != "isograd-trace" ||
      (header.value("version", 0) != 1 && header.value("version", 0) != 2))
    refuse(R"(it must have "format": "isograd-trace", and a "version" of 1 or 2)");
  CaseResult result;
  if (header.contains("script") && !header["script"].is_null()) {
    result.config = header["script"];
    result.engine = "script";
    result.model = result.layout = "unknown";
    result.precision = result.config.at("precision").get<std::string>();
    result.world_size = result.config.at("world_size").get<int>();
    result.workload = hash_name(hash_text(trace.string()));
  } else {
    result = describe_case(resolve_traced_case(trace, header.at("case")));
    result.engine = header["case"].value("engine", "external");
    result.config["engine"] = result.engine;
  }
  result.device = header.value("device", "cpu");
  result.backend = "unknown";
  result.oversubscribed = header.value("shares_devices", false) || header.value("shares_cores", false);
  return result;
}

CaseResult describe_trace(const std::string& given, const std::string& command) {
  const fs::path trace = fs::absolute(given).lexically_normal();
  std::error_code error;
  if (!fs::is_regular_file(trace / "trace.json", error))
    refuse(quote(given), " has no trace.json; give the folder of a trace, which docs/trace.md describes");
  try {
    CaseResult result = describe_header(trace, Json::parse(read_file(trace / "trace.json")));
    result.id = given;
    result.folder = trace;
    result.reproduce = cat(command, " check ", shell_word(trace.string()));
    return result;
  } catch (const std::exception& problem) {
    refuse("trace.json in ", quote(given), ": ", printable(problem.what()));
  }
}

/// With no time limit, since a large model takes minutes. The worker prints its own progress and errors.
void run_export(const JobCase& job) {
  Pipe question;
  Pipe answer;
  Process worker({.arguments = {Programs::locate().worker, "--export"},
                  .input = question.reader(),
                  .output = answer.writer(),
                  .errors = STDERR_FILENO});
  answer.close_writer();
  const std::string request = dump(encode(job)) + "\n";
  if (write(question.writer(), request.data(), request.size()) != std::ssize(request)) fail("cannot start the export");
  question.close_writer();
  std::string said;
  while (answer.read_into(said, 1)) continue;
  if (const int status = worker.wait(); status != 0) fail("the export ", describe_ending(status));
  if (said != "done\n") fail(ReportFile::full_disk);
}

}  // namespace

ExitStatus check_command(const std::vector<std::string>& traces, const OutputArguments& output) {
  std::vector<CaseResult> results;
  for (const std::string& trace : traces) {
    if (std::ranges::count(results, trace, &CaseResult::id) == 0)
      results.push_back(describe_trace(trace, shell_command(output.invoked_as)));
  }
  require_free(output);
  const Programs programs = Programs::locate();
  const Machine machine = Machine::probe(programs);
  const RunFolder claimed(output);
  const fs::path& out = claimed.path();
  ReportFile report(out / "report.json", report_head({"check", {}, {}, {}}, machine, {"unknown"}),
                    static_cast<int>(results.size()));
  supervise_signals();
  try {
    const ScratchFolder scratch(out);
    JudgeClient judge({programs.judge, "--serve", scratch.path() / "quiet.lock"}, scratch.path() / "judge.log");
    for (size_t index = 0; index < results.size(); ++index) {
      report.save();
      JudgeClient::Answer answer = judge.await(results[index].folder.value_or(""));
      results[index].seconds = answer.seconds;
      results[index].conclude(std::move(answer.verdict));
      report.add(index, results[index]);
    }
  } catch (const std::runtime_error& error) {
    report.stop(error);
  }
  report.save();
  const Results judged = report.cases();
  if (!judged.empty())
    std::cout << (judged.size() == 1 ? checks_table(*judged.front()) : results_table(judged))
              << findings_text(judged, out);
  return close_with_summary(report);
}

ExitStatus export_command(const Suite& suite, const std::string& out) {
  if (suite.cases.size() != 1) {
    refuse("export takes one case, but ", suite.cases.size(),
           " are selected; give --model and --layout, or a --filter");
  }
  std::error_code error;
  if (fs::exists(out, error) && !fs::is_empty(out, error))
    refuse("--out ", quote(out), " is not an empty folder; choose a new one");
  const fs::path folder = fs::absolute(make_folder(out));
  const Case& c = suite.cases.front();
  run_export(JobCase{folder, c.config});
  Json config = subject_config(c);
  for (const char* key : {"engine", "compile", "compiled_autograd", "kernels", "timed_steps"}) config.erase(key);
  write_json(folder / "trace.json", {{"format", "isograd-trace"}, {"version", c.trace_version()}, {"case", config}});
  std::cout << "Train from " << printable((fs::path(out) / "inputs.json").string())
            << ", write the steps beside it, and then run: isograd check " << printable(shell_word(out)) << '\n';
  return ExitStatus::AsExpected;
}

}  // namespace isograd
