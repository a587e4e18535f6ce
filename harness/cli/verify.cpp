#include <iostream>

#include "harness/cli/output.hpp"
#include "harness/launch/runner.hpp"
#include "harness/launch/survey.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"
#include "reports/terminal.hpp"

namespace isograd {
namespace {

using Words = std::vector<std::string>;

/// "--batch" of "--batch" and of "--batch=8", and "batch" of "batch=8". Empty for a value.
std::string option_name(const std::string& word) {
  const bool dashed =
      word.size() > 1 && word[0] == '-' && std::isdigit(static_cast<unsigned char>(word[1])) == 0 && word[1] != '.';
  return dashed || word.find('=') != std::string::npos ? word.substr(0, word.find('=')) : "";
}

/// Options replace the script's options of their name. Anything else replaces all its arguments.
Words baseline_arguments(Words own, const Words& given) {
  if (!given.empty() && option_name(given.front()).empty()) return given;
  for (auto word = given.begin(); word != given.end(); ++word) {
    const std::string name = option_name(*word);
    if (name.empty()) continue;
    const auto is_option = [](const std::string& other) { return !option_name(other).empty(); };
    const auto values = std::find_if(word + 1, given.end(), is_option) - (word + 1) + (*word == name ? 0 : 1);
    for (auto old = own.begin(); (old = std::ranges::find(own, name, option_name)) != own.end();) {
      const auto follow = std::find_if(old + 1, own.end(), is_option) - (old + 1);
      own.erase(old, old + 1 + (*old == name ? std::min(values, follow) : 0));
    }
  }
  own.insert(own.end(), given.begin(), given.end());
  return own;
}

void require_script(const ScriptCommand& command) {
  std::error_code error;
  if (!command.is_module && !fs::is_regular_file(command.script, error))
    refuse("the script ", quote(command.script), " is not a file; give its path, or -m and a module's name");
}

CaseResult describe(const VerifyArguments& arguments, const VerifyOptions& options) {
  const ScriptCommand& command = options.parallel;
  CaseResult result;
  result.engine = "script";
  result.model = command.is_module ? command.script : fs::path(command.script).filename().string();
  result.id = cat("script.", command.is_module ? command.script : fs::path(command.script).stem().string(), ".n",
                  options.world_size);
  result.layout = result.precision = result.device = result.backend = "unknown";
  result.world_size = options.world_size;
  result.config = {{"script", command.script},
                   {"arguments", command.arguments},
                   {"baseline_script", options.alone.script},
                   {"baseline_arguments", options.alone.arguments},
                   {"steps", options.steps},
                   {"accept", options.accept},
                   {"timeout", options.timeout}};
  result.workload =
      hash_name(hash_text(dump(command.arguments) + (command.is_module ? command.script : read_file(command.script))));
  Words words = {"-n", cat(options.world_size)};
  const auto add = [&](const char* flag, const std::string& value, const std::string& usual = "") {
    if (value != usual) words.push_back(cat(flag, '=', value));
  };
  add("--steps", cat(options.steps), cat(VerifyArguments().steps));
  add("--timeout", cat(options.timeout), cat(VerifyArguments().timeout));
  add("--precision", options.precision);
  add("--python", arguments.python);
  std::ranges::copy(launch_arguments(arguments.launch), std::back_inserter(words));
  add("--baseline-script", arguments.baseline_script);
  add("--baseline-args", arguments.baseline_args);
  for (const std::string& code : options.accept) add("--accept", code);
  if (options.share_devices) words.emplace_back("--share-devices");
  if (command.is_module) words.emplace_back("-m");
  words.insert(words.end(), arguments.command.begin(), arguments.command.end());
  std::ranges::transform(words, words.begin(), shell_word);
  result.reproduce = cat(shell_command(arguments.output.invoked_as), " verify ", join(words, " "));
  return result;
}

}  // namespace

ExitStatus verify_command(const VerifyArguments& arguments) {
  const ScriptCommand parallel{
      arguments.command.front(), arguments.is_module, {arguments.command.begin() + 1, arguments.command.end()}};
  ScriptCommand alone = arguments.baseline_script.empty()
                            ? parallel
                            : ScriptCommand{arguments.baseline_script, false, parallel.arguments};
  const std::optional<Words> replacements = split_words(arguments.baseline_args);
  if (!replacements)
    refuse("--baseline-args is ", quote(arguments.baseline_args), ", which opens a quote and never closes it");
  alone.arguments = baseline_arguments(alone.arguments, *replacements);
  require_script(parallel);
  require_script(alone);
  require_free(arguments.output);
  const Programs programs = Programs::locate(arguments.python);
  const Machine machine =
      survey(programs, {arguments.launch, arguments.world_size, true, planned_folder(arguments.output)});
  if (const std::optional<std::string> problem = machine.python_problem())
    fail("verify needs Python with PyTorch, but ", *problem);

  const VerifyOptions options{
      parallel,
      alone,
      arguments.world_size,
      arguments.steps,
      arguments.timeout,
      arguments.precision,
      arguments.accept,
      arguments.share_devices,
      [&](const std::string& stage) { std::cerr << printable(parallel.script) << ": " << stage << '\n'; }};
  CaseResult result = describe(arguments, options);
  const RunFolder claimed(arguments.output);
  const fs::path& out = claimed.path();
  const fs::path folder = case_folder(result.id);
  fs::remove_all(out / folder);
  fs::create_directories(out / folder);
  ReportFile report(out / "report.json", report_head({"verify", {}, {}, {}}, machine, {"unknown"}), 1);
  report.save();
  supervise_signals();
  result.seconds = -seconds_now();
  try {
    Verifier(programs, machine, options, out / folder).run(result);
    result.seconds += seconds_now();
    if (result.verdict.status != Status::Pass || arguments.keep_traces) result.folder = folder;
    report.set_backend(result.backend);
    report.add(0, result);
    std::cout << '\n' << checks_table(result) << findings_text(report.cases(), out);
  } catch (const std::runtime_error& error) {
    report.stop(error);
  }
  std::error_code ignored;
  if (!result.folder) fs::remove_all(out / folder, ignored);
  fs::remove(out / "cases", ignored);
  report.save();
  return close_with_summary(report);
}

}  // namespace isograd
