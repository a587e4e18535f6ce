#include "harness/cluster/python.hpp"

#include "harness/cluster/build_facts.hpp"
#include "harness/support/error.hpp"
#include "harness/support/json.hpp"
#include "harness/support/process.hpp"
#include "harness/support/system.hpp"

namespace isograd {

bool PythonFacts::has_release(const std::string& libtorch) const {
  const auto own = versions.find(pytorch_package().key);
  return own != versions.end() && split(own->second, '+').front() == libtorch;
}

Python Python::choose(const std::string& asked, const fs::path& packages) {
  if (!asked.empty()) return {asked, packages};
  return {environment_variable("ISOGRAD_PYTHON").value_or(fs::exists(built_python) ? built_python : "python3"),
          packages};
}

Strings Python::command(const std::string& module) const { return {interpreter, "-u", packages / "start.py", module}; }

std::string Python::attaching_path() const {
  const std::string others = environment_variable("PYTHONPATH").value_or("");
  return (packages / "attach").string() + (others.empty() ? "" : ":" + others);
}

PythonFacts Python::probe(const Strings& more_packages) const {
  const std::string fix = "; name another with --python";
  try {
    Strings words = command("isograd.runtime.probe");
    append(words, more_packages);
    const Output answer = run_briefly(words);
    if (answer.status == 0) return {Json::parse(answer.text).get<std::map<std::string, std::string>>(), {}};
    const std::string said = printable(split(trim(answer.errors), '\n').back());
    return {{},
            fmt::format("{} {}{}{}{}", printable(interpreter), describe_ending(answer.status), said.empty() ? "" : ": ",
                        said, fix)};
  } catch (const Json::exception&) {
    return {{}, fmt::format("{} does not answer as Python does{}", printable(interpreter), fix)};
  } catch (const std::runtime_error& error) {
    return {{}, error.what() + fix};
  }
}

std::optional<std::string> Python::lacks(const Strings& names) const {
  if (names.empty()) return std::nullopt;
  std::vector<PythonPackage> needed;
  for (const std::string& name : names) needed.push_back({name, printable(name)});
  return problem(probe(names), needed);
}

std::optional<std::string> Python::problem(const PythonFacts& facts, const std::vector<PythonPackage>& needed) const {
  Strings missing;
  for (const PythonPackage& package : needed) {
    if (!facts.versions.contains(package.key)) missing.push_back(package.name);
  }
  if (facts.problem || missing.empty()) return facts.problem;
  return fmt::format("{} has no {}; name another with --python", printable(interpreter), join(missing, ", ", " or "));
}

}  // namespace isograd
