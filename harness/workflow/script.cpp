#include "harness/workflow/script.hpp"

#include <unistd.h>

#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"

namespace isograd {
namespace {

/// "--batch" of "--batch" and of "--batch=8", and "batch" of "batch=8". Empty for a value.
std::string option_name(const std::string& word) {
  const bool dashed =
      word.size() > 1 && word[0] == '-' && std::isdigit(static_cast<unsigned char>(word[1])) == 0 && word[1] != '.';
  return dashed || word.find('=') != std::string::npos ? word.substr(0, word.find('=')) : "";
}

/// Options replace the script's options of their name. Anything else replaces all its arguments.
Strings replace_arguments(Strings own, const Strings& given) {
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
  append(own, given);
  return own;
}

ScriptCommand checked(ScriptCommand command) {
  std::error_code error;
  if (!command.is_module && !fs::is_regular_file(command.script, error))
    refuse("the script {} is not a file; give its path, or -m and a module's name", quote(command.script));
  return command;
}

/// The first word that is a script's name, or else the program.
ScriptCommand main_script(const Strings& words) {
  if (words.front().ends_with(".py") && access(words.front().c_str(), X_OK) != 0)
    refuse("{} is a script, so -n must give the number of processes; or give its whole command after --",
           quote(words.front()));
  const auto named = std::ranges::find_if(
      words, [](const std::string& word) { return word.ends_with(".py") || word.ends_with(".sh"); });
  return {named == words.end() ? words.front() : *named, false, words};
}

}  // namespace

ScriptCommand Script::parallel() const {
  return checked({command.front(), is_module, {command.begin() + 1, command.end()}});
}

ScriptCommand Script::one_process(ScriptCommand own) const {
  const std::optional<Strings> replacements = split_words(one_process_args);
  if (!replacements) refuse("--baseline-args is {}, which opens a quote and never closes it", quote(one_process_args));
  own.arguments = replace_arguments(own.arguments, *replacements);
  if (one_process_script.empty()) return own;
  checked({one_process_script});
  own.script = own.folder == "." ? one_process_script : fs::absolute(one_process_script).string();
  own.is_module = false;
  return own;
}

CaseResult Script::describe(const Request& request) const {
  if (is_launch() && (is_module || !request.python.empty() || !request.devices.launch.hosts.empty() ||
                      !request.devices.launch.launcher.empty()))
    refuse("-m, --python, --hosts and --launcher are for -n N SCRIPT; a command chooses those itself");
  const ScriptCommand own = is_launch() ? main_script(command) : parallel();
  const ScriptCommand alone = one_process(own);
  CaseResult result;
  result.engine = script_engine;
  result.model = is_module ? own.script : fs::path(own.script).filename().string();
  result.id = fmt::format("{}.{}.{}", script_engine, is_module ? own.script : fs::path(own.script).stem().string(),
                          is_launch() ? "command" : fmt::format("n{}", world_size));
  result.layout = result.precision = result.device = result.backend = "unknown";
  result.world_size = std::max(world_size, 1);
  result.config = {{"script", own.script},
                   {"arguments", own.arguments},
                   {"baseline_script", alone.script},
                   {"baseline_arguments", alone.arguments},
                   {"steps", steps},
                   {"accept", accept},
                   {"timeout", timeout}};
  result.workload = hash_name(hash_text(
      dump(own.arguments) + (is_module || !fs::is_regular_file(own.script) ? own.script : read_file(own.script))));

  Strings words = {"verify"};
  if (!is_launch()) append(words, {"-n", std::to_string(world_size)});
  const auto add = [&](const std::string& flag, const std::string& value, const std::string& usual = "") {
    if (value != usual) words.push_back(flag + '=' + value);
  };
  add("--steps", std::to_string(steps), std::to_string(Script().steps));
  add("--timeout", significant(timeout, 6), significant(Script().timeout, 6));
  add("--precision", precision);
  add("--python", request.python);
  request.devices.launch.add_to(words);
  add("--baseline-script", one_process_script);
  add("--baseline-args", one_process_args);
  for (const std::string& code : accept) add("--accept", code);
  if (request.devices.share_devices) words.emplace_back("--share-devices");
  if (is_module) words.emplace_back("-m");
  if (is_launch()) words.emplace_back("--");
  append(words, command);
  result.reproduce = command_line(request.output, words);
  return result;
}

}  // namespace isograd
