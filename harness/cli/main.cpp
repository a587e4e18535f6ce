#include <unistd.h>

#include <iostream>

#include "harness/cli/options.hpp"
#include "harness/cluster/build_facts.hpp"
#include "harness/launch/keeper.hpp"
#include "harness/launch/survey.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// Removes a job's command from the arguments of `run` or `bench`, and returns it.
Strings take_command(Strings& arguments) {
  const auto dashes = std::ranges::find(arguments, "--");
  if (arguments.end() - dashes < 2 || (arguments[1] != "run" && arguments[1] != "bench")) return {};
  Strings words(dashes + 1, arguments.end());
  // One word may also be a suite.
  const bool is_program =
      words[0].find('/') != std::string::npos && !words[0].ends_with(".json") && access(words[0].c_str(), X_OK) == 0;
  if (words.size() == 1 && !is_program) return {};
  arguments.erase(dashes, arguments.end());
  return words;
}

void require_no_commands(Suite& suite) {
  const auto is_aside = [](const Case& c) { return c.script && c.optional; };
  if (!std::ranges::all_of(suite.cases, is_aside)) std::erase_if(suite.cases, is_aside);
  for (const Case& c : suite.cases) {
    if (c.script) refuse("{} is a command, which only run and bench can take; leave it out with --filter", quote(c.id));
  }
}

void require_known_command(const CLI::App& app, const Strings& arguments) {
  Strings commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  if (arguments.size() > 1 && !arguments[1].starts_with('-') && !contains(commands, arguments[1]))
    refuse("{} is not a command; {}", quote(arguments[1]), suggest(arguments[1], commands));
}

/// Those that isograd gives to copies of itself.
std::optional<int> run_inner_command(const Strings& arguments) {
  if (arguments.size() > 2 && arguments[1] == limit_holder_command)
    return hold_power_limits({arguments.begin() + 2, arguments.end()});
  if (arguments.size() > 3 && arguments[1] == keeper_command)
    return keep_rank({arguments[2]}, {arguments.begin() + 3, arguments.end()});
  if (arguments.size() == 4 && arguments[1] == describe_host_command)
    return describe_host(arguments[2], {arguments[3]});
  return std::nullopt;
}

int dispatch(const Strings& arguments) {
  if (const std::optional<int> status = run_inner_command(arguments)) return *status;

  CLI::App app("Checks that parallel training computes what one device would, and measures what it costs.", "isograd");
  app.set_version_flag("--version", fmt::format("isograd {}", version));
  app.footer("Exit status: 0 all as expected, 1 a check failed, 2 bad usage or input, 3 no verdict.");
  app.require_subcommand(0, 1);
  Selection selection;
  Request run;
  Script verify;
  run.output.invoked_as = arguments.at(0);
  Strings traces;
  bool list = false;
  CLI::App* run_app = app.add_subcommand("run", "Train on real ranks, judge against one device, and write a report");
  add_selection(*run_app, selection, list);
  add_run_options(*run_app, run);
  add_accept(*run_app, selection.accept);
  BenchOptions bench;
  CLI::App* bench_app = app.add_subcommand("bench", "The same gate, then long timed passes: speed, memory and energy");
  add_selection(*bench_app, selection, list);
  add_run_options(*bench_app, run);
  add_accept(*bench_app, selection.accept);
  add_bench_options(*bench_app, bench);
  bench_app->footer("isograd bench [OPTIONS] -- COMMAND judges your own job as verify does, and then times it.");
  AuditArguments audit;
  audit.output.invoked_as = arguments.at(0);
  CLI::App* audit_app = app.add_subcommand("audit", "Check your own PyTorch job while it runs, at any size");
  add_audit_options(*audit_app, audit);
  WatchArguments watch;
  CLI::App* watch_app = app.add_subcommand("watch", "Run any job, and say which of its devices sat idle");
  add_watch_options(*watch_app, watch);
  CLI::App* plan_app = app.add_subcommand("plan", "Show ranks, groups, schedule, memory and traffic; starts nothing");
  add_selection(*plan_app, selection, list);
  PlanArguments plan;
  add_plan_options(*plan_app, plan);
  ShrinkArguments shrink;
  CLI::App* shrink_app = app.add_subcommand("shrink", "Find the smallest case that fails as one in a report does");
  add_shrink_options(*shrink_app, shrink, run);
  TriageArguments triage;
  CLI::App* triage_app = app.add_subcommand("triage", "Name the host, device or link that is wrong, slow or dead");
  add_triage_options(*triage_app, triage, selection, run);
  TuneArguments tune;
  CLI::App* tune_app = app.add_subcommand("tune", "Find the fastest layout that fits and passes");
  add_tune_options(*tune_app, tune, selection, run);
  CLI::App* verify_app = app.add_subcommand("verify", "Judge your own PyTorch script against its one-process run");
  add_verify_options(*verify_app, verify, run);
  CLI::App* export_app = app.add_subcommand("export", "Write a case's weights and batches, for another trainer");
  add_selection(*export_app, selection, list);
  export_app->add_option("--out", run.output.out, "A new folder")->required()->type_name("DIR");
  CLI::App* check_app = app.add_subcommand("check", "Judge traces that another trainer wrote");
  check_app->add_option("trace", traces, "A trace's folder")->required();
  add_output(*check_app, run.output);
  CompareArguments compare;
  CLI::App* compare_app = app.add_subcommand("compare", "Set runs side by side, and gate on regressions");
  add_compare_options(*compare_app, compare);
  CLI::App* accept_app = app.add_subcommand("accept", "Make a run the level that the gate holds later ones to");
  add_accept_options(*accept_app, compare);
  CLI::App* report_app = app.add_subcommand("report", "Make a page, Markdown, JUnit XML or CSV from a report's JSON");
  add_format_options(*report_app, compare.formats,
                     "A report or its folder, the shards of one run, or a comparison.json");
  CLI::App* doctor_app = app.add_subcommand("doctor", "Say what this machine has, what is missing, and the fix");
  add_launch_options(*doctor_app, run.devices.launch);
  SelftestArguments selftest;
  CLI::App* selftest_app =
      app.add_subcommand("selftest", "Try every part of isograd that touches a GPU; needs no network");
  add_selftest_options(*selftest_app, selftest);

  require_known_command(app, arguments);
  Strings own = arguments;
  selection.command = take_command(own);
  try {
    app.parse(Strings(own.rbegin(), own.rend() - 1));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    refuse("{}; --help lists what is allowed", printable(error.what()));
  }
  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return static_cast<int>(ExitStatus::BadUsage);
  }
  if (doctor_app->parsed()) return static_cast<int>(doctor_command(run.devices.launch));
  if (selftest_app->parsed()) return static_cast<int>(selftest_command(selftest));
  if (compare_app->parsed()) return static_cast<int>(compare_command(compare));
  if (accept_app->parsed()) return static_cast<int>(accept_command(compare));
  if (report_app->parsed()) return static_cast<int>(report_command(compare.formats));
  if (audit_app->parsed()) return audit_command(audit);
  if (watch_app->parsed()) return watch_command(watch);
  if (verify_app->parsed()) return static_cast<int>(verify_command(verify, run));
  if (check_app->parsed()) return static_cast<int>(check_command(traces, run));
  if (shrink_app->parsed()) return static_cast<int>(shrink_command(shrink, run));
  triage.keys = tune.keys = selection.overrides();
  triage.words = words_given(*triage_app);
  if (triage_app->parsed()) return static_cast<int>(triage_command(triage, run));
  if (tune_app->parsed()) return static_cast<int>(tune_command(tune, run));
  Suite suite = selection.load();
  if (list) return static_cast<int>(list_command(suite));
  bench.given = bench_options_given(*bench_app);
  if (bench_app->parsed()) return static_cast<int>(bench_command(suite, run, bench));
  if (run_app->parsed()) return static_cast<int>(run_command(suite, run));
  require_no_commands(suite);
  return static_cast<int>(export_app->parsed() ? export_command(suite, run.output.out) : plan_command(suite, plan));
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
