#include <unistd.h>

#include <iostream>

#include "harness/support/error.hpp"
#include "harness/workflow/workflows.hpp"

namespace isograd {
namespace {

/// With no time limit, since a large model takes minutes. The worker prints its own progress and errors.
void run_export(const JobCase& job) {
  Pipe question;
  Pipe answer;
  Process worker({.arguments = {Programs::locate().worker, "--export"},
                  .environment = without_ucx(),
                  .input = question.reader(),
                  .output = answer.writer(),
                  .errors = STDERR_FILENO});
  answer.close_writer();
  const std::string request = dump(encode(job)) + "\n";
  if (write(question.writer(), request.data(), request.size()) != std::ssize(request)) fail("cannot start the export");
  question.close_writer();
  std::string said;
  while (answer.read_into(said, 1)) continue;
  if (const int status = worker.wait(); status != 0) fail("the export {}", describe_ending(status));
  if (said != "done\n") fail("the disk is full");
}

}  // namespace

ExitStatus export_command(const Suite& suite, const std::string& out) {
  if (suite.cases.size() != 1) {
    refuse("export takes one case, but {} are selected; give --model and --layout, or a --filter", suite.cases.size());
  }
  std::error_code error;
  if (fs::exists(out, error) && !fs::is_empty(out, error))
    refuse("--out {} is not an empty folder; choose a new one", quote(out));
  const fs::path folder = fs::absolute(make_folder(out));
  const Case& c = suite.cases.front();
  run_export(JobCase{folder, c.config});
  Json config = portable_config(c);
  config.erase("timed_steps");
  write_json(folder / "trace.json", {{"format", "isograd-trace"}, {"version", c.trace_version()}, {"case", config}});
  std::cout << "Train from " << printable((fs::path(out) / "inputs.json").string())
            << ", write the steps beside it, and then run: isograd check " << printable(shell_word(out)) << '\n';
  return ExitStatus::AsExpected;
}

}  // namespace isograd
