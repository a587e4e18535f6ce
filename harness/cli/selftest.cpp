// `isograd selftest`: every part that touches a GPU, through isograd's own commands.

#include <fcntl.h>

#include <iostream>
#include <ranges>

#include "harness/cli/commands.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/support/table.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/model/report.hpp"

namespace isograd {
namespace {

using Problem = std::optional<std::string>;

struct Part {
  std::string name;
  Strings arguments;
  Problem obstacle = {};  ///< Why this machine cannot run it.
  /// What the exit status does not show.
  std::function<Problem(const CaseResult&)> inspect = [](const CaseResult&) { return Problem(); };
};

/// A figure that is null on a GPU is code that did not work there.
Problem lacks(const Metrics& metrics, const Strings& keys) {
  for (const std::string& key : keys) {
    if (metrics.unmeasured.contains(key)) return fmt::format("{} is missing: {}", key, metrics.unmeasured.at(key));
  }
  return std::nullopt;
}

std::vector<Part> parts_for(const Machine& machine, const Programs& programs, const std::string& device) {
  const bool on_gpus = device == "cuda";
  const size_t gpus = on_gpus ? machine.local.libraries.gpus.size() : 0;
  const Problem no_nccl = gpus > 0 ? Problem() : "NCCL needs a GPU";
  const auto run = [&](const char* command, Strings words) {
    words.insert(words.begin(), command);
    append(words, {"--device", device, "--share-devices", "--python", programs.python.interpreter});
    return words;
  };
  const auto uses_nccl = [](const CaseResult& result) {
    return result.backend == "nccl" && (result.world_size == 1 || !result.transports.empty())
               ? Problem()
               : "NCCL named no transport";
  };
  const auto measures = [on_gpus](const CaseResult& result) {
    return lacks(result.verdict.metrics,
                 on_gpus ? Strings{"mfu", "peak_memory_bytes", "device_utilisation", "energy_joules"}
                         : Strings{"mfu", "peak_memory_bytes", "device_utilisation"});
  };
  const std::string pairs = "*.@(ddp2|fsdp2|tp2|pp2|ddp2-zero1|ddp2-zero2|tp2-sp)";
  const std::string peers = gpus == 1 ? "single" : "fsdp=2";
  const std::string script = programs.libraries / "python" / "selftest_script.py";
  std::vector<Part> parts = {
      {"nccl-alone", run("run", {"--layout", "single", "--precision", "bf16", "--backend", "nccl"}), no_nccl,
       uses_nccl},
      {"smoke", run("run", {"smoke"})},
      {"nccl-pairs", run("run", {"nightly", "--filter", engines().front().name + pairs, "--backend", "nccl"}), no_nccl,
       uses_nccl},
      {"bench",
       run("bench", {"--model", "llama-small", "--layout", "single", "--seconds", on_gpus ? "10" : "1", "--timeline"}),
       {},
       measures},
      {"collectives", run("bench", {"--layout", "ddp=2", "--seconds", "0.5", "--collectives"})},
      {"verify",
       {"verify", "-n", "2", "--share-devices", "--python", programs.python.interpreter, script, device},
       machine.python_problem({pytorch_package()})},
      // One launch that keeps every GPU busy. A bench's many short ones spend most of their time starting.
      {"watch",
       {"watch", "--", programs.self, "run", "--model", "llama-small", "--layout",
        gpus > 1 ? fmt::format("ddp={}", gpus) : "single", "--steps", "1", "--set",
        fmt::format("batch={}", on_gpus ? 16 * gpus : 8), "--set", on_gpus ? "timed_steps=2500" : "timed_steps=10",
        "--device", device}},
      {"triage",
       {"triage", "--world", fmt::to_string(std::max<size_t>(gpus, 2)), "--device", device, "--share-devices",
        "--backend", on_gpus ? "nccl" : "mpi"}},
      {"tune", run("tune", {"--model", on_gpus ? "llama-small" : "mlp-tiny", "--world", gpus == 1 ? "1" : "2",
                            "--budget", on_gpus ? "30" : "5"})},
      {"faults", run("run", {"faults"})}};
  for (const EngineSpec& engine : engines() | std::views::drop(1)) {
    parts.insert(std::ranges::find(parts, "verify", &Part::name),
                 {engine.name, run("run", {"--engine", engine.name, "--layout", peers}),
                  engine.needs_python() ? machine.python_problem(engine.packages) : Problem()});
  }
  return parts;
}

/// What went wrong, if anything did.
Problem perform(const Part& part, const Programs& programs, const fs::path& out) {
  const fs::path folder = out / part.name;
  Strings words = part.arguments;
  words.insert(part.name == "watch" ? words.end() : words.begin() + 1, {"--out", folder, "--overwrite"});
  words.insert(words.begin(), programs.self);
  const fs::path log_path = folder.string() + ".log";
  const File log(log_path, O_WRONLY | O_CREAT | O_TRUNC);
  Process process({.arguments = words, .output = log.descriptor(), .errors = log.descriptor()});
  while (!process.ends_within(0.1)) {
    if (interruption()) process.stop(10);
  }
  if (process.wait() != 0) return fmt::format("it {}; see {}", describe_ending(process.wait()), log_path.string());
  for (const CaseResult& result : read_report(folder / "report.json").cases) {
    if (Problem problem = part.inspect(result)) return problem;
  }
  return std::nullopt;
}

}  // namespace

ExitStatus selftest_command(const SelftestArguments& arguments) {
  require_free(arguments.output, {"selftest.txt"});
  const Programs programs = Programs::locate(arguments.python);
  const Machine machine = Machine::probe(programs, /*needs_python=*/true);
  if (arguments.device == "cuda" && machine.local.libraries.gpus.empty())
    fail("selftest needs a GPU, but {}; see `isograd doctor`, or rehearse with --device cpu",
         machine.local.libraries.why_no_gpu);
  std::vector<Part> parts = parts_for(machine, programs, arguments.device);
  Strings names;
  for (const Part& part : parts) names.push_back(part.name);
  for (const Strings& given : {arguments.only, arguments.skipped}) {
    for (const std::string& name : given) {
      if (!contains(names, name)) refuse("{} is not a part of selftest; {}", quote(name), suggest(name, names));
    }
  }
  std::erase_if(parts, [&](const Part& part) {
    return (!arguments.only.empty() && !contains(arguments.only, part.name)) || contains(arguments.skipped, part.name);
  });
  const fs::path out = make_folder(arguments.output.out);
  supervise_signals();
  Table table({"part", "result", ">time", ""});
  int passed = 0;
  int failed = 0;
  for (const Part& part : parts) {
    if (interruption() || part.obstacle) {
      table.add({part.name, part.obstacle ? "unsupported" : "not run", "", part.obstacle.value_or("")});
      continue;
    }
    std::cerr << part.name << " on " << arguments.device << '\n';
    const double started = seconds_now();
    const Problem problem = perform(part, programs, out);
    ++(problem ? failed : passed);
    table.add({part.name, problem ? "FAIL" : "pass", format_seconds(seconds_now() - started), problem.value_or("")});
  }
  const std::string text = fmt::format("{}\n{} of {} passed on {}.\n", table.render(), passed,
                                       count_of(std::ssize(parts), "part"), arguments.device);
  write_atomically(out / "selftest.txt", text);
  std::cout << '\n' << text << "Reports: " << printable(out.string()) << '\n';
  if (interruption() || passed + failed == 0) return ExitStatus::NoVerdict;
  return failed > 0 ? ExitStatus::Failed : ExitStatus::AsExpected;
}

}  // namespace isograd
