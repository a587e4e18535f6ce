#include "harness/spec/script.hpp"

#include <unistd.h>

#include "harness/spec/engines.hpp"
#include "harness/spec/key_reader.hpp"
#include "harness/support/files.hpp"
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

/// The first word that is a script's or a module's name, or else the program.
ScriptCommand main_script(const Strings& words) {
  if (words.front().ends_with(".py") && access(words.front().c_str(), X_OK) != 0)
    refuse("{} is a script, so -n must give the number of processes; or give its whole command after --",
           quote(words.front()));
  const auto named = std::ranges::find_if(
      words, [](const std::string& word) { return word.ends_with(".py") || word.ends_with(".sh"); });
  if (named != words.end()) return {*named, false, words};
  for (size_t i = words.size() - 1; i > 0; --i) {
    if (words[i - 1] == "-m" || words[i - 1] == "--module") return {words[i], true, words};
  }
  return {words.front(), false, words};
}

/// A list of words, or text that is split as a shell would.
Strings read_words(KeyReader& keys, const char* key) {
  if (!keys.has(key) || keys.raw(key).is_array()) return keys.texts(key);
  const std::string text = keys.text(key, "");
  const std::optional<Strings> words = split_words(text);
  if (!words) blame(key, "{} is {}, which opens a quote and never closes it", key, quote(text));
  return *words;
}

}  // namespace

ScriptCommand Script::parallel() const {
  return is_launch() ? main_script(command)
                     : checked({command.front(), is_module, {command.begin() + 1, command.end()}});
}

ScriptCommand Script::reference(ScriptCommand own) const {
  const std::optional<Strings> replacements = split_words(baseline_args);
  if (!replacements) refuse("--baseline-args is {}, which opens a quote and never closes it", quote(baseline_args));
  own.arguments = replace_arguments(own.arguments, *replacements);
  if (!baseline_python.empty()) {
    const fs::path python = fs::path(folder) / baseline_python;
    std::error_code error;
    if (!fs::is_regular_file(python, error) || access(python.c_str(), X_OK) != 0)
      refuse("--baseline-python is {}, which is no program; give the path of an environment's bin/python",
             quote(baseline_python));
    own.interpreter = fs::absolute(python);
  }
  if (baseline_script.empty()) return own;
  const std::string script = checked({fs::path(folder) / baseline_script}).script;
  own.script = own.folder == "." ? script : fs::absolute(script).string();
  own.is_module = false;
  return own;
}

Strings Script::launch_words() const {
  Strings words = folder.empty() ? Strings{} : Strings{"env", "-C", folder};
  append(words, command);
  return words;
}

std::string Script::id() const {
  const ScriptCommand own = parallel();
  return fmt::format("{}.{}.{}", script_engine, own.is_module ? own.script : fs::path(own.script).stem().string(),
                     is_launch() ? "command" : fmt::format("n{}", world_size));
}

std::string Script::workload_hash(bool of_script) const {
  ScriptCommand own = parallel();
  if (of_script) own.arguments.erase(own.arguments.begin(), std::ranges::find(own.arguments, own.script));
  const fs::path file = fs::path(is_launch() ? folder : "") / own.script;
  return hash_name(
      hash_text(dump(own.arguments) + (own.is_module || !fs::is_regular_file(file) ? own.script : read_file(file))));
}

Strings Script::options() const {
  Strings words;
  const auto add = [&](const std::string& flag, const std::string& value, const std::string& usual = "") {
    if (value != usual) words.push_back(flag + '=' + value);
  };
  const auto in_folder = [&](const std::string& path) {
    return path.empty() ? path : (fs::path(folder) / path).string();
  };
  add("--at", std::to_string(at), "0");
  add("--steps", std::to_string(steps), std::to_string(Script().steps));
  add("--timeout", significant(timeout, 6), significant(Script().timeout, 6));
  add("--precision", precision);
  add("--baseline-script", in_folder(baseline_script));
  add("--baseline-args", baseline_args);
  add("--baseline-python", in_folder(baseline_python));
  add("--baseline-ranks", std::to_string(baseline_ranks), "0");
  for (const std::string& code : accept) add("--accept", code);
  return words;
}

const Strings& script_precisions() {
  static const Strings coarsest_first = {"bf16", "fp16", "tf32", "fp32", "fp64"};
  return coarsest_first;
}

const Strings& command_keys() {
  static const Strings keys = {
      "command",   "args",          "world",           "folder",          "accept",         "at",   "steps", "timeout",
      "precision", "baseline_args", "baseline_script", "baseline_python", "baseline_ranks", "needs"};
  return keys;
}

Script read_command(KeyReader& keys) {
  Script script;
  script.command = read_words(keys, "command");
  if (script.command.empty())
    blame("command", R"(command is empty; write it as "torchrun --nproc-per-node 2 train.py")");
  append(script.command, read_words(keys, "args"));
  constexpr std::string_view place = "{world}";
  const int ranks = static_cast<int>(keys.has("world") ? keys.integer("world", 0, 2, 4096) : 0);
  const std::string world = std::to_string(ranks);
  const bool has_place = join(script.command).find(place) != std::string::npos;
  if (!has_place && script.command.front().ends_with(".py")) script.world_size = ranks;
  if (script.is_launch() && keys.has("world") != has_place)
    blame(keys.has("world") ? "world" : "command",
          "a command gets its world size only where it says {}; give both that and world, or neither", place);
  script.needs = keys.texts("needs");
  if (script.is_launch() && !script.needs.empty())
    blame("needs", "needs is given, but isograd knows the interpreter only of a script that it starts; remove it");
  for (std::string& word : script.command) {
    for (size_t found = 0; (found = word.find(place, found)) != std::string::npos;)
      word.replace(found, place.size(), world);
  }
  script.folder = keys.text("folder", "");
  std::error_code error;
  if (!script.folder.empty() && !fs::is_directory(script.folder, error))
    blame("folder", "folder is {}, which is no folder", quote(script.folder));
  if (!script.is_launch()) script.command.front() = fs::path(script.folder) / script.command.front();
  for (const std::string& listed : keys.texts("accept")) {
    for (const std::string& code : split(listed, ',')) script.accept.push_back(lower(trim(code)));
  }
  script.at = static_cast<int>(keys.integer("at", 0, 0, 100'000'000));
  script.steps = static_cast<int>(keys.integer("steps", script.steps, 1, 10000));
  script.timeout = keys.real("timeout", script.timeout, 0.1, 1e6);
  if (keys.has("precision")) script.precision = script_precisions()[keys.choice("precision", script_precisions())];
  script.baseline_args = keys.text("baseline_args", "");
  script.baseline_script = keys.text("baseline_script", "");
  script.baseline_python = keys.text("baseline_python", "");
  if (keys.has("baseline_ranks")) script.baseline_ranks = static_cast<int>(keys.integer("baseline_ranks", 1, 1, 4096));
  script.reference(script.parallel());
  return script;
}

}  // namespace isograd
