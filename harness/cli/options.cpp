#include "harness/cli/options.hpp"

namespace isograd {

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
  key("model", "NAME", "A Hugging Face folder, config.json or cached hub name; or " + join(models));
  key("layout", "KEYS", "Such as ddp=4, hsdp=2x2,tp=2 or pp=2,ddp=2,zero=1");
  key("world", "N", "The world size, for a layout with a degree of -1");
  key("engine", "NAMES", "native or pytorch, or both as native,pytorch");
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

void add_output(CLI::App& command, OutputArguments& output) {
  command
      .add_option("--out", output.out, "The folder for report.json and failed cases' traces. Default: runs/<date-time>")
      ->type_name("DIR");
  command.add_flag("--overwrite", output.overwrite, "Replace a report that is already there");
}

void add_launch_options(CLI::App& command, LaunchRequest& launch) {
  command
      .add_option("--hosts", launch.hosts,
                  "Such as a,b or node[1-4]:8, or a host file. Default: a Slurm allocation's, or this one")
      ->type_name("LIST");
  command
      .add_option("--launcher", launch.launcher,
                  "Starts the ranks in place of mpiexec, such as 'srun --mpi=pmix -n {n}'")
      ->type_name("COMMAND");
}

void add_format_options(CLI::App& command, FormatArguments& formats, const char* what) {
  command.add_option("report", formats.paths, what)->required();
  command.add_option("--format", formats.format, "Of what is printed. Default: terminal")
      ->transform(CLI::IsMember({"terminal", "markdown", "html", "junit", "json", "csv"}, CLI::ignore_case));
  command.add_option("--out", formats.output.out, "Also write every format into this folder")->type_name("DIR");
  command.add_flag("--overwrite", formats.output.overwrite, "Replace those that are already there");
}

void add_compare_options(CLI::App& command, CompareArguments& compare) {
  add_format_options(command, compare.formats,
                     "Reports, or folders of them. The last run is judged against the others");
  command.add_flag("--gate", compare.gate, "Exit 1 on a regression, a new failure, or a case that vanished");
  command.add_option("--threshold", compare.threshold, "The least change that counts. Default: 10%")
      ->type_name("SHARE");
  command.add_option("--nights", compare.nights, "Only so many runs before the last. Default: 14")
      ->check(CLI::Range(1, 1000))
      ->type_name("N");
}

void add_selftest_options(CLI::App& command, SelftestArguments& selftest) {
  command.add_option("part", selftest.only, "Only these parts, such as smoke or bench");
  command.add_option("--skip", selftest.skipped, "Not this part; may be repeated")
      ->type_name("PART")
      ->allow_extra_args(false);
  command.add_option("--device", selftest.device, "Default: cuda. cpu rehearses it")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  command.add_option("--python", selftest.python, "The interpreter for the pytorch engine and verify")
      ->type_name("PATH");
  add_output(command, selftest.output);
}

void add_verify_options(CLI::App& command, VerifyArguments& verify) {
  command.add_option("-n,--nproc-per-node", verify.world_size, "The number of processes")
      ->required()
      ->check(CLI::Range(2, 4096))
      ->type_name("N");
  command.add_option("script", verify.command, "The script, and then its own arguments")->required();
  command.add_flag("-m,--module", verify.is_module, "The script is a module's name, as in python -m");
  command
      .add_option("--baseline-args", verify.baseline_args,
                  "Options that the one-process run gets in place of the script's own, such as the global batch size")
      ->type_name("ARGS");
  command
      .add_option("--baseline-script", verify.baseline_script,
                  "For the one-process run, if the script cannot start on one")
      ->type_name("PATH");
  command.add_option("--python", verify.python, "The interpreter that has the script's packages")->type_name("PATH");
  command.add_option("--steps", verify.steps, "Optimizer steps to judge. Default: 3")
      ->check(CLI::Range(1, 10000))
      ->type_name("N");
  command
      .add_option("--timeout", verify.timeout,
                  "With no optimizer step for this long, the script has hung. Default: 120")
      ->check(CLI::Range(0.1, 1e6))
      ->type_name("SECONDS");
  command.add_option("--precision", verify.precision, "The script's coarsest arithmetic. Default: as it is seen")
      ->check(CLI::IsMember({"fp64", "fp32", "tf32", "fp16", "bf16"}));
  command.add_option("--accept", verify.accept, "A finding that is no mistake here; may be repeated")
      ->check(CLI::IsMember({"batchnorm", "excess-traffic", "repeated-samples"}))
      ->allow_extra_args(false);
  command.add_flag("--share-devices", verify.share_devices, "Allow several ranks on a GPU");
  command.add_flag("--keep-traces", verify.keep_traces, "Keep the trace after a pass too");
  add_launch_options(command, verify.launch);
  add_output(command, verify.output);
  command.positionals_at_end();
}

void add_run_options(CLI::App& command, RunArguments& run) {
  add_output(command, run.output);
  command.add_flag("--keep-traces", run.keep_traces, "Keep the traces of cases that pass too");
  command.add_option("--device", run.devices.device, "Default: auto, which takes GPUs if there are any")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  command.add_option("--backend", run.devices.backend, "Default: auto, which takes NCCL if each rank has a GPU")
      ->check(CLI::IsMember({"auto", "mpi", "nccl"}));
  command.add_option("--python", run.python, "The interpreter for the pytorch engine")->type_name("PATH");
  command.add_flag("--share-devices", run.devices.share_devices, "With --device cuda, allow several ranks on a GPU");
  add_launch_options(command, run.devices.launch);
}

constexpr const char* bench_group = "Benchmark";

void add_bench_options(CLI::App& command, BenchArguments& bench) {
  BenchOptions& options = bench.options;
  command.option_defaults()->group(bench_group);
  command.add_option("--seconds", options.seconds, "Timed steps for each case, at most. Default: 30")
      ->check(CLI::Range(0.01, 1e5))
      ->type_name("SECONDS");
  command
      .add_option("--margin", options.margin,
                  "Stop once the interval is within this share of the median. Default: 0.02")
      ->check(CLI::Range(0.0, 1.0))
      ->type_name("SHARE");
  command.add_flag("--limit", options.limit, "Also time the same ranks with no communication");
  command.add_flag("--timeline", options.timeline, "Write a Perfetto timeline of each case");
  command.add_flag("--collectives", options.collectives, "Also time and check the collectives along each mesh axis");
  command.add_option("--peak-tflops", options.peak_tflops, "A rank's peak rate, for MFU. Default: measured")
      ->check(CLI::Range(1e-6, 1e6))
      ->type_name("RATE");
  CLI::Option* sweep = command
                           .add_option("--power-limits", bench.power_limits,
                                       "Try these limits, such as 400,300,200, or auto. Needs root")
                           ->type_name("WATTS");
  command
      .add_option("--power-goal", options.power_goal.kind,
                  "Default: slowdown, the lowest limit within --power-slowdown")
      ->check(CLI::IsMember({"slowdown", "energy", "time", "cost"}))
      ->needs(sweep);
  command.add_option("--power-slowdown", options.power_goal.slowdown, "Default: 1.1")
      ->check(CLI::Range(1.0, 1e3))
      ->type_name("RATIO")
      ->needs(sweep);
  command.add_option("--power-eta", options.power_goal.eta, "The weight of energy in the goal cost. Default: 0.5")
      ->check(CLI::Range(0.0, 1.0))
      ->type_name("SHARE")
      ->needs(sweep);
}

std::string bench_options_given(const CLI::App& command) {
  std::string words;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group() != bench_group || option->count() == 0) continue;
    words +=
        cat(' ', option->get_name(), option->get_expected_min() == 0 ? "" : " " + shell_word(option->results().back()));
  }
  return words;
}

void add_watch_options(CLI::App& command, WatchArguments& watch) {
  command.add_option("command", watch.command, "The job, after --")->required();
  command.add_option("--interval", watch.interval, "Between samples. Default: 0.5")
      ->check(CLI::Range(0.02, 3600.0))
      ->type_name("SECONDS");
  command.add_option("--out", watch.output.out, "A folder for watch.json")->type_name("DIR");
  command.add_flag("--overwrite", watch.output.overwrite, "Replace a watch.json that is already there");
  command.positionals_at_end();
}

}  // namespace isograd
