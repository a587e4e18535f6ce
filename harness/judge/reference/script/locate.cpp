// Where in the model a script's two runs part.

#include <ranges>

#include "harness/judge/reference/script/checks.hpp"

namespace isograd::judge::script {
namespace {

using SumsByName = std::map<std::string, Sums>;

SumsByName outputs_of(const RunStep& run) {
  SumsByName all;
  const Record whole = joined(run.records);
  for (const Sums& own : whole.outputs) all[own.name] = own;
  return all;
}

/// The module from which on all outputs differ. One that differs alone may just give a rank's part of a sum.
std::optional<std::string> first_wrong_output(const Step& step) {
  SumsByName parallel = outputs_of(step.parallel);
  std::vector<SumsByName> nudged;
  for (const RunStep& run : step.nudged) nudged.push_back(outputs_of(run));
  std::optional<std::string> first;
  for (const Sums& right : step.plain.records.front().outputs) {
    const Sums& own = parallel[right.name];
    if (own.elements != right.elements) continue;
    double yardstick = step.script.working_eps() * right.squares;
    for (SumsByName& run : nudged) yardstick = std::max(yardstick, std::abs(run[right.name].squares - right.squares));
    const bool holds = std::abs(own.squares - right.squares) <= k * yardstick;
    first = holds ? std::nullopt : std::optional(first.value_or(right.name));
  }
  return first;
}

}  // namespace

Finding not_comparable(const Step& step, const std::string& why) {
  return finding_of({Code::NotComparable, step.index}, "the gradients differ at step {}, but that need be no fault: {}",
                    step.index, why);
}

/// Buffers are not anchored, since a wrongly filled one is a mistake of the parallel run's.
std::optional<Finding> explain_buffers(const Step& step) {
  const auto buffer = find_differing_buffer(step, static_cast<int>(step.readers.size()));
  if (!buffer) return std::nullopt;
  return finding_of({Code::ForwardMismatch, step.index, {buffer->second}, {buffer->first}},
                    "the gradients differ from one process's at step {}. The buffer {} starts that step with other "
                    "values on rank {} than in one process, so check how it is {}.",
                    step.index, printable(buffer->first), buffer->second,
                    step.index == 0 ? "filled" : "updated: probably from the rank's own samples alone");
}

std::optional<Finding> explain_forward(const Step& step) {
  const std::optional<std::string> module = first_wrong_output(step);
  if (!module) return std::nullopt;
  if (const Replay& replay = step.plain.records.front().replay; replay.fed && !replay.in_turns)
    return not_comparable(
        step,
        "the ranks' inputs were joined along their first dim, and the outputs differ, so that may not "
        "be the samples'. Read the data with a DataLoader.");
  std::string cause =
      "Look at what is computed there or just before it, such as a bias that every rank adds before a sum, "
      "a missing collective, or statistics over the rank's own batch.";
  if (step.index > step.script.run.at)
    cause =
        "The earlier steps were right, so forward probably reads a stale copy of the weights, or other state that has "
        "come apart.";
  return finding_of(
      {Code::ForwardMismatch, step.index},
      "with the same parameters and samples at step {}, the outputs differ from one process's, from {} on. {}",
      step.index, module->empty() ? "the model's own forward" : "the module " + quote(*module), cause);
}

/// Backward goes through the modules in the reverse of the order in which they ended.
std::string where_backward_parts(const Step& step, const Names& failing) {
  const std::vector<Sums>& modules = step.plain.records.front().outputs;
  std::set<std::string> wrong;
  std::set<std::string> trained;
  for (const std::string& name : step.plain.names(trace::gradient_kind)) {
    const std::string owner = name.substr(0, name.rfind('.'));
    trained.insert(owner);
    if (contains(failing, name)) wrong.insert(owner);
  }
  std::optional<std::string> right;
  for (const Sums& module : modules | std::views::reverse) {
    if (!wrong.contains(module.name)) {
      right = trained.contains(module.name) ? module.name : right;
      continue;
    }
    if (!right)
      return fmt::format(" The outputs agree, and backward differs from its first module on, {}.", quote(module.name));
    return fmt::format(
        " The outputs agree. Backward is right through the module {}, and first differs in {}, so look there and "
        "between them.",
        quote(*right), quote(module.name));
  }
  return "";
}

}  // namespace isograd::judge::script
