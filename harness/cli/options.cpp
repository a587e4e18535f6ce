#include "harness/cli/options.hpp"

#include "harness/workflow/verification.hpp"

namespace isograd {
namespace {

CLI::Option* option(CLI::App& command, const char* name, const char* type, auto& value, const std::string& help,
                    const auto&... checks) {
  CLI::Option* added = command.add_option(name, value, help)->type_name(type);
  (added->check(checks), ...);
  return added;
}

void add_history_options(CLI::App& command, CompareArguments& compare) {
  option(command, "--threshold", "SHARE", compare.threshold, "The least change that counts. Default: 10%");
  option(command, "--run-id", "ID", compare.run_id,
         "The last run must have this id, so that an old one cannot pass for it");
}

/// Those suite keys as options of their own, and --set for the rest.
void add_keys(CLI::App& command, Selection& selection, const char* group, const Strings& wanted) {
  const auto key = [&](const std::string& name, const char* type, const std::string& help) {
    const auto store = [&selection, name](const std::string& value) { selection.flags[name] = value; };
    if (contains(wanted, name))
      command.add_option_function<std::string>("--" + name, store, help)->type_name(type)->group(group);
  };
  Strings models;
  for (const ModelPreset& preset : model_presets()) models.push_back(preset.dims.name);
  key("model", "NAME", "A Hugging Face folder, config.json or cached hub name; or " + join(models));
  key("layout", "KEYS", "Such as ddp=4, hsdp=2x2,tp=2 or pp=2,ddp=2,zero=1");
  key("world", "N", "The world size, for a layout with a degree of -1");
  key("engine", "NAMES", fmt::format("{}, or several as {}", join(engine_names(), " or "), join(engine_names(), ",")));
  key("precision", "NAME", "fp64, fp32, bf16, fp16 or fp8");
  key("steps", "N", "Steps to trace and judge");
  key("seed", "N", "Of the weights, batches and dropout masks");
  key("inject", "FAULT", "Plant a known bug, such as sum-not-mean");
  key("timeout", "SECONDS", "Without progress for this long, a case has hung");
  option(command, "--set", "KEY=VALUE", selection.settings, "Any other suite key")
      ->allow_extra_args(false)
      ->group(group);
}

}  // namespace

void add_selection(CLI::App& command, Selection& selection, bool& list) {
  Strings suites;
  for (const BuiltinSuite& suite : builtin_suites()) suites.emplace_back(suite.name);
  command.add_option("suite", selection.suite, fmt::format("A suite file, or one of {}. Default: smoke", join(suites)));
  add_keys(command, selection, "One case, or overrides for a suite",
           {"model", "layout", "world", "engine", "precision", "steps", "seed", "inject", "timeout"});
  option(command, "--filter", "GLOB", selection.filters,
         "Only cases whose id matches, or with !(GLOB) does not; may be repeated")
      ->allow_extra_args(false);
  option(command, "--shard", "I/N", selection.shard, "Only part I of N, counted from 1");
  command.add_flag("--list", list, "Print the selected cases' ids, and stop");
}

void add_output(CLI::App& command, OutputArguments& output) {
  option(command, "--out", "DIR", output.out,
         "The folder for report.json and failed cases' traces. Default: runs/<date-time>");
  command.add_flag("--overwrite", output.overwrite, "Replace a report that is already there");
}

void add_launch_options(CLI::App& command, LaunchRequest& launch) {
  option(command, "--hosts", "LIST", launch.hosts,
         "Such as a,b or node[1-4]:8, or a host file. Default: a Slurm allocation's, or this one");
  option(command, "--launcher", "COMMAND", launch.launcher,
         "Starts the ranks in place of mpiexec, such as 'srun --mpi=pmix -n {n}'");
}

void add_format_options(CLI::App& command, FormatArguments& formats, const char* what) {
  command.add_option("report", formats.paths, what)->required();
  command.add_option("--format", formats.format, "Of what is printed. Default: terminal")
      ->transform(CLI::IsMember({"terminal", "markdown", "html", "junit", "json", "csv"}, CLI::ignore_case));
  option(command, "--out", "DIR", formats.output.out, "Also write every format into this folder");
  command.add_flag("--overwrite", formats.output.overwrite, "Replace those that are already there");
}

void add_compare_options(CLI::App& command, CompareArguments& compare) {
  add_format_options(command, compare.formats,
                     "Reports, or folders of them. The last run is judged against the others");
  command.add_flag("--gate", compare.gate, "Exit 1 on a regression, and 3 if something could not be compared");
  add_history_options(command, compare);
  option(command, "--nights", "N", compare.nights, "Only so many runs before the last. Default: all",
         CLI::Range(1, 1000));
  option(command, "--keep", "N", compare.keep, "Add the run to the first folder, and keep the last N that were added",
         CLI::Range(1, 100000));
}

void add_accept_options(CLI::App& command, CompareArguments& accept) {
  command.add_option("history", accept.formats.paths, "The history's folder, and then the run. Default: its newest")
      ->required();
  option(command, "--reason", "TEXT", accept.reason, "Why this is as it should be")->required();
  add_history_options(command, accept);
}

void add_selftest_options(CLI::App& command, SelftestArguments& selftest) {
  command.add_option("part", selftest.only, "Only these parts, such as smoke or bench");
  option(command, "--skip", "PART", selftest.skipped, "Not this part; may be repeated")->allow_extra_args(false);
  command.add_option("--device", selftest.device, "Default: cuda. cpu rehearses it")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  option(command, "--python", "PATH", selftest.python, "The interpreter for verify, and for engines in Python");
  add_output(command, selftest.output);
}

void add_accept(CLI::App& command, Strings& accept) {
  command.add_option("--accept", accept, "A finding that is no mistake in your job; may be repeated")
      ->check(CLI::IsMember(meant_differences()))
      ->allow_extra_args(false);
}

void add_verify_options(CLI::App& command, Script& verify, Request& request) {
  option(command, "-n,--nproc-per-node", "N", verify.world_size, "The number of processes, for a script",
         CLI::Range(2, 4096));
  command
      .add_option("script", verify.command,
                  "After --, the command that starts your job; or with -n, a script and its arguments")
      ->required();
  command.add_flag("-m,--module", verify.is_module, "The script is a module's name, as in python -m");
  option(command, "--baseline-args", "ARGS", verify.baseline_args,
         "Options that the one-process run gets in place of the script's own, such as the global batch size");
  option(command, "--baseline-script", "PATH", verify.baseline_script,
         "For the one-process run, if the script cannot start on one");
  option(command, "--baseline-python", "PATH", verify.baseline_python,
         "For the one-process run, to judge an upgrade against this environment");
  option(command, "--baseline-ranks", "K", verify.baseline_ranks,
         "The reference runs on so many processes, if the model does not fit one", CLI::Range(1, 4096));
  option(command, "--at", "STEP", verify.at, "The first step to judge, counted from 0", CLI::Range(0, 100'000'000));
  option(command, "--python", "PATH", request.python, "The interpreter that has the script's packages");
  option(command, "--steps", "N", verify.steps, "Optimizer steps to judge. Default: 3", CLI::Range(1, 10000));
  option(command, "--timeout", "SECONDS", verify.timeout,
         "With no optimizer step for this long, the script has hung. Default: 120", CLI::Range(0.1, 1e6));
  command.add_option("--precision", verify.precision, "The script's coarsest arithmetic. Default: as it is seen")
      ->check(CLI::IsMember(script_precisions()));
  add_accept(command, verify.accept);
  command.add_flag("--share-devices", request.devices.share_devices, "Allow several ranks on a GPU");
  command.add_flag("--keep-traces", request.keep_traces, "Keep the trace after a pass too");
  add_launch_options(command, request.devices.launch);
  add_output(command, request.output);
  command.positionals_at_end();
}

void add_run_options(CLI::App& command, Request& run) {
  add_output(command, run.output);
  command.add_flag("--keep-traces", run.keep_traces, "Keep the traces of cases that pass too");
  command.add_option("--device", run.devices.device, "Default: auto, which takes GPUs if there are any")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--backend", run.devices.backend, "Default: auto, which takes NCCL if each rank has a GPU")
      ->check(CLI::IsMember({"auto", "mpi", "nccl"}));
  option(command, "--python", "PATH", run.python, "The interpreter for engines in Python");
  command.add_flag("--share-devices", run.devices.share_devices,
                   "With --device cuda or --backend nccl, allow several ranks on a GPU");
  add_launch_options(command, run.devices.launch);
}

constexpr const char* bench_group = "Benchmark";

void add_bench_options(CLI::App& command, BenchOptions& options) {
  command.option_defaults()->group(bench_group);
  option(command, "--seconds", "SECONDS", options.seconds, "Timed steps for each case, at most. Default: 30",
         CLI::Range(0.01, 1e5));
  option(command, "--margin", "SHARE", options.margin,
         "Stop once the interval is within this share of the median. Default: 0.02", CLI::Range(0.0, 1.0));
  command.add_flag("--limit", options.limit, "Also time the same ranks with no communication");
  command.add_flag("--timeline", options.timeline, "Write a Perfetto timeline of each case");
  command.add_flag("--collectives", options.collectives, "Also time and check the collectives along each mesh axis");
  option(command, "--peak-tflops", "RATE", options.peak_tflops, "A rank's peak rate, for MFU. Default: measured",
         CLI::Range(1e-6, 1e6));
  CLI::Option* sweep = option(command, "--power-limits", "WATTS", options.power_limits,
                              "Try these limits, such as 400,300,200, or auto. Needs root");
  command
      .add_option("--power-goal", options.power_goal.kind,
                  "Default: slowdown, the lowest limit within --power-slowdown")
      ->check(CLI::IsMember({"slowdown", "energy", "time", "cost"}))
      ->needs(sweep);
  option(command, "--power-slowdown", "RATIO", options.power_goal.slowdown, "Default: 1.1", CLI::Range(1.0, 1e3))
      ->needs(sweep);
  option(command, "--power-eta", "SHARE", options.power_goal.eta, "The weight of energy in the goal cost. Default: 0.5",
         CLI::Range(0.0, 1.0))
      ->needs(sweep);
}

std::string bench_options_given(const CLI::App& command) {
  std::string words;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group() != bench_group || option->count() == 0) continue;
    words += fmt::format(" {}{}", option->get_name(),
                         option->get_expected_min() == 0 ? "" : " " + shell_word(option->results().back()));
  }
  return words;
}

void add_audit_options(CLI::App& command, AuditArguments& audit) {
  command.add_option("command", audit.command, "The job, after --")->required();
  option(command, "--overhead", "SHARE", audit.overhead, "Of the job's time, what checks may take. Default: 2%");
  option(command, "--accept", "FINDING", audit.accept, "One that is no mistake in your job; may be repeated")
      ->allow_extra_args(false);
  command.add_flag("--stop-on-finding", audit.stop_on_finding, "End the job at the first mistake or hang");
  option(command, "--timeout", "SECONDS", audit.timeout,
         "With no step for this long, say where each rank stands. Default: 600", CLI::Range(0.1, 1e6));
  option(command, "--resumes", "DIR", audit.resumes, "The audit of the run whose checkpoint this one loads");
  option(command, "--prometheus", "FILE", audit.prometheus, "Keep the figures in this text file too");
  add_output(command, audit.output);
  command.positionals_at_end();
}

void add_plan_options(CLI::App& command, PlanArguments& plan) {
  command.add_flag("--json", plan.json, "Print JSON");
  CLI::Option* calibration = option(command, "--calibration", "REPORT", plan.calibration,
                                    "Predict a step's time, from a report of tune or of bench --collectives");
  option(command, "--ranks-per-host", "N", plan.ranks_per_host,
         "Of the cluster that is predicted. Default: as measured", CLI::Range(1, 4096))
      ->needs(calibration);
}

void add_shrink_options(CLI::App& command, ShrinkArguments& shrink, Request& request) {
  command.add_option("report", shrink.report, "A report with a failed case, or its folder")->required();
  option(command, "--filter", "GLOB", shrink.only, "The id of the case. Default: the first that is not as expected");
  option(command, "--repeats", "N", shrink.repeats, "The most runs that a failure may take to show. Default: 10",
         CLI::Range(1, 1000));
  option(command, "--timeout", "SECONDS", shrink.timeout, "In place of the case's", CLI::Range(0.1, 1e6));
  add_run_options(command, request);
  command.remove_option(command.get_option("--keep-traces"));
}

void add_triage_options(CLI::App& command, TriageArguments& triage, Selection& selection, Request& request) {
  option(command, "--world", "N", triage.world,
         "Default: a rank for each GPU, or else for each host, or each core here",
         CLI::Range(1, static_cast<int>(largest_world)));
  option(command, "--inject", "FAULTS", triage.faults, "Plant some, such as bit-flip@3,slow-link@2-5")->delimiter(',');
  option(command, "--timeout", "SECONDS", triage.timeout,
         "Without progress for this long, a rank has hung. Default: 30", CLI::Range(1.0, 1e6));
  option(command, "--slowdown", "RATIO", triage.slowdown,
         "Against its like, from which a device is slow. Default: 1.2 for a GPU, and 2 for a CPU",
         CLI::Range(1.01, 1e3));
  command.add_flag("--all-pairs", triage.all_pairs, "Try every link, in as many rounds as there are ranks");
  add_keys(command, selection, "The training", {"model", "precision", "steps", "seed"});
  add_run_options(command, request);
  for (const char* unused : {"--keep-traces", "--python"}) command.remove_option(command.get_option(unused));
}

void add_tune_options(CLI::App& command, TuneArguments& tune, Selection& selection, Request& request) {
  option(command, "--world", "N", tune.world, "The number of ranks", CLI::Range(1, 1 << 14))->required();
  option(command, "--budget", "SECONDS", tune.budget, "It times fewer layouts, to end within this. Default: 600",
         CLI::Range(1.0, 1e6));
  option(command, "--memory", "SIZE", tune.memory_bytes, "The most for a rank's tensors, such as 60GB")
      ->check(CLI::PositiveNumber.description(""))
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true).description(""));
  command.add_option("--goal", tune.goal, "Default: speed")->check(CLI::IsMember({"speed", "energy"}));
  command.add_flag("--list", tune.only_lists, "Print the layouts that fit, and stop");
  add_keys(command, selection, "The workload", {"model", "layout", "engine", "precision", "steps", "seed", "timeout"});
  command.get_option("--model")->required();
  command.get_option("--layout")->description("Keys that every layout must have, such as tp=8");
  command.get_option("--engine")->type_name("NAME")->description(join(engine_names(), " or "));
  add_run_options(command, request);
}

Strings words_given(const CLI::App& command) {
  Strings words = {command.get_name()};
  for (const CLI::Option* option : command.get_options()) {
    const std::string name = option->get_name();
    if (option->count() == 0 || name == "--out" || name == "--overwrite") continue;
    for (const std::string& value : option->results())
      append(words, option->get_expected_min() == 0 ? Strings{name} : Strings{name, value});
  }
  return words;
}

void add_watch_options(CLI::App& command, WatchArguments& watch) {
  command.add_option("command", watch.command, "The job, after --")->required();
  option(command, "--interval", "SECONDS", watch.interval, "Between samples. Default: 0.5", CLI::Range(0.02, 3600.0));
  option(command, "--out", "DIR", watch.output.out, "A folder for watch.json");
  command.add_flag("--overwrite", watch.output.overwrite, "Replace a watch.json that is already there");
  command.positionals_at_end();
}

}  // namespace isograd
