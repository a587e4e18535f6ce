#include <CLI/CLI.hpp>
#include <iostream>

#include "harness/cli/commands.hpp"
#include "harness/launch/build_facts.hpp"
#include "harness/launch/keeper.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

void add_selection(CLI::App& command, Selection& selection, bool& list) {
  std::vector<std::string> suites;
  for (const BuiltinSuite& suite : builtin_suites()) suites.emplace_back(suite.name);
  command.add_option("suite", selection.suite, cat("A suite file, or one of ", join(suites), ". Default: smoke"));
  const auto key = [&](const std::string& name, const char* type, const std::string& help) {
    const auto store = [&selection, name](const std::string& value) { selection.flags[name] = value; };
    command.add_option_function<std::string>("--" + name, store, help)
        ->type_name(type)
        ->group("One case, or overrides for a suite");
  };
  std::vector<std::string> models;
  for (const ModelPreset& preset : model_presets()) models.push_back(preset.dims.name);
  key("model", "NAME", join(models));
  key("layout", "KEYS", "Such as ddp=4, hsdp=2x2,tp=2 or pp=2,ddp=2,zero=1");
  key("world", "N", "The world size, for a layout with a degree of -1");
  key("engine", "NAME", "native");
  key("precision", "NAME", "fp64, fp32 or bf16");
  key("steps", "N", "Steps to trace and judge");
  key("seed", "N", "Of the weights, batches and dropout masks");
  key("inject", "FAULT", "Plant a known bug, such as sum-not-mean");
  key("timeout", "SECONDS", "Without progress for this long, a case has hung");
  command.add_option("--set", selection.settings, "Any other suite key")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false)
      ->group("One case, or overrides for a suite");
  command.add_option("--filter", selection.filters, "Only cases whose id matches; may be repeated")
      ->type_name("GLOB")
      ->allow_extra_args(false);
  command.add_option("--shard", selection.shard, "Only part I of N, counted from 1")->type_name("I/N");
  command.add_flag("--list", list, "Print the selected cases' ids, and stop");
}

void add_run_options(CLI::App& command, RunArguments& run) {
  command
      .add_option("--out", run.out, "The folder for report.json and failed cases' traces. Default: runs/<date-time>")
      ->type_name("DIR");
  command.add_flag("--overwrite", run.overwrite, "Replace a report that is already there");
  command.add_flag("--keep-traces", run.keep_traces, "Keep the traces of cases that pass too");
  command.add_option("--device", run.devices.device, "Default: auto, which takes GPUs if there are any")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--backend", run.devices.backend, "Default: auto, which takes NCCL if each rank has a GPU")
      ->check(CLI::IsMember({"auto", "mpi", "nccl"}));
  command.add_flag("--share-devices", run.devices.share_devices, "With --device cuda, allow several ranks on a GPU");
}

int dispatch(const std::vector<std::string>& arguments) {
  if (arguments.size() > 3 && arguments[1] == keeper_command)
    return keep_rank({arguments[2]}, {arguments.begin() + 3, arguments.end()});

  CLI::App app("Checks that parallel training computes what one device would, and measures what it costs.", "isograd");
  app.set_version_flag("--version", cat("isograd ", version));
  app.footer("Exit status: 0 all as expected, 1 a check failed, 2 bad usage or input, 3 no verdict.");
  app.require_subcommand(0, 1);
  Selection selection;
  RunArguments run;
  run.invoked_as = arguments.at(0);
  bool list = false;
  bool json = false;
  CLI::App* run_app = app.add_subcommand("run", "Train on real ranks, judge against one device, and write a report");
  add_selection(*run_app, selection, list);
  add_run_options(*run_app, run);
  CLI::App* plan_app = app.add_subcommand("plan", "Show ranks, groups, schedule, memory and traffic; starts nothing");
  add_selection(*plan_app, selection, list);
  plan_app->add_flag("--json", json, "Print JSON");
  const CLI::App* doctor_app = app.add_subcommand("doctor", "Say what this machine has, what is missing, and the fix");

  const std::vector<std::string> commands = {"run", "plan", "doctor"};
  if (arguments.size() > 1 && !arguments[1].starts_with('-') && std::ranges::count(commands, arguments[1]) == 0) {
    refuse(quote(arguments[1]), " is not a command; ", suggest(arguments[1], commands));
  }
  try {
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend() - 1));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    refuse(printable(error.what()), "; --help lists what is allowed");
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return static_cast<int>(ExitStatus::BadUsage);
  }
  if (doctor_app->parsed()) return static_cast<int>(doctor_command());
  const Suite suite = selection.load();
  if (list) return static_cast<int>(list_command(suite));
  return static_cast<int>(run_app->parsed() ? run_command(suite, run) : plan_command(suite, json));
}

}  // namespace
}  // namespace isograd

int main(int argc, char** argv) {
  try {
    return isograd::dispatch({argv, argv + argc});
  } catch (const isograd::UsageError& error) {
    std::cerr << "isograd: " << error.what() << '\n';
    return static_cast<int>(isograd::ExitStatus::BadUsage);
  } catch (const std::exception& error) {
    std::cerr << "isograd: " << error.what() << '\n';
    return static_cast<int>(isograd::ExitStatus::NoVerdict);
  }
}
