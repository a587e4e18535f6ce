#include <iostream>

#include "harness/cli/commands.hpp"
#include "harness/cluster/build_facts.hpp"
#include "harness/launch/survey.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/support/table.hpp"
#include "harness/workflow/conformance.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

class Examination {
 public:
  void ok(const std::string& item, const std::string& fact) { table_.add({"ok", item, fact}); }

  void remark(const std::string& item, const std::string& fact, const std::string& advice) {
    table_.add({"note", item, fact});
    advice_ += wrap(fmt::format("{}: {}", item, advice));
  }

  void problem(const std::string& item, const std::string& fact, const std::string& fix) {
    table_.add({"PROBLEM", item, fact});
    advice_ += wrap(fmt::format("{}: {}", item, fix));
    healthy_ = false;
  }

  ExitStatus print() const {
    std::cout << table_.render() << (advice_.empty() ? "" : "\n") << advice_
              << (healthy_ ? "\nisograd can run here.\n" : "\nisograd cannot run here yet.\n");
    return healthy_ ? ExitStatus::AsExpected : ExitStatus::NoVerdict;
  }

 private:
  Table table_{{"", "", ""}};
  std::string advice_;
  bool healthy_ = true;
};

void examine_gpus(const Probe& probe, Examination& exam) {
  if (probe.versions.contains("cuda"))
    exam.ok("CUDA", fmt::format("{}, NCCL {}", probe.versions.at("cuda"), probe.versions.at("nccl")));
  for (const ProbedGpu& gpu : probe.gpus)
    exam.ok("GPU", fmt::format("{}, {}, {}", gpu.name, format_bytes(static_cast<double>(gpu.memory_bytes)), gpu.uuid));
  if (!probe.gpus.empty()) return;
  exam.remark("GPU", "none: " + probe.why_no_gpu,
              probe.versions.contains("cuda")
                  ? "ranks will run on the CPU. For GPUs, check nvidia-smi and CUDA_VISIBLE_DEVICES."
                  : "ranks will run on the CPU. For GPUs, use ISOGRAD_VARIANT=cuda scripts/run, or build against a "
                    "CUDA LibTorch.");
}

void examine_python(const Python& python, Examination& exam) {
  const PythonFacts facts = python.probe();
  if (const auto problem = python.problem(facts, {pytorch_package()})) {
    exam.remark("Python", "none with PyTorch",
                fmt::format("{}. Only `verify` and the engines in Python need it.", *problem));
    return;
  }
  Strings found = {facts.versions.at("python")};
  for (const EngineSpec& engine : engines()) {
    for (const auto& [key, name] : engine.packages) {
      if (facts.versions.contains(key)) found.push_back(fmt::format("{} {}", name, facts.versions.at(key)));
    }
  }
  exam.ok("Python", fmt::format("{}, at {}", join(found, ", "), python.interpreter));
}

void examine_settings(Examination& exam) {
  for (const char* name : {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"}) {
    if (environment_variable(name) == "1")
      exam.remark("TF32", fmt::format("{}=1", name),
                  "fp32 cases on GPUs may fail as baseline-inexact; unset the variable.");
  }
  std::error_code error;
  const auto free = static_cast<double>(fs::space("/dev/shm", error).available);
  if (!error && free < 256e6) {
    exam.remark("/dev/shm", format_bytes(free) + " free",
                "MPI and NCCL pass data through it; start the container with --shm-size=1g.");
  }
}

/// False if ranks cannot start on them.
bool examine_hosts(const Programs& programs, const LaunchRequest& launch, Machine& machine, Examination& exam) {
  machine.launcher.follow(launch);
  if (machine.launcher.is_local()) return true;
  try {
    machine = survey(programs, {launch, 2, false, fs::current_path()});
  } catch (const std::runtime_error& error) {
    exam.problem("hosts", "cannot be used from this folder", error.what());
    return false;
  }
  for (const Host& host : machine.hosts) {
    exam.ok("host", fmt::format("{}: {}, {}, {}", host.name, count_of(host.cores(), "core"),
                                format_bytes(static_cast<double>(host.memory_bytes)),
                                count_of(std::ssize(host.libraries.gpus), "GPU")));
  }
  return true;
}

/// Only a real run shows that the launcher, the backend and the judge work together.
void try_a_case(const Programs& programs, const Machine& machine, Examination& exam) {
  const Suite suite{"doctor", {}, {}, {resolve_case({{"model", "mlp-tiny"}, {"layout", "ddp=2"}, {"timeout", 30}})}};
  const ScratchFolder out(machine.launcher.is_local() ? fs::temp_directory_path() : fs::current_path());
  const Request request{{out.path(), false, "isograd"}};
  const PlacedSuite placed(suite, request, machine);
  Driver driver(machine, request, suite, 1, placed.backends());
  driver.run([&] { run_conformance(driver, placed, {}); });
  const ReportFile& report = driver.report();
  const Placement& placement = placed.placements.front();
  const std::string trial = fmt::format("2 ranks on {} over {}, started by {}", placement.device, placement.backend,
                                        machine.launcher.is_local() ? programs.mpiexec : machine.launcher.describe());
  if (report.summary().exit_status == ExitStatus::AsExpected) {
    exam.ok("trial run", trial);
    return;
  }
  const Finding* cause = report.cases().empty() ? nullptr : report.cases().front()->verdict.cause();
  exam.problem("trial run", trial,
               fmt::format("{}\nThe launcher must be {}'s own; set ISOGRAD_MPIEXEC to its path.",
                           cause != nullptr ? fmt::format("{}\n{}", cause->message, cause->details)
                                            : report.summary().stopped.value_or(""),
                           machine.local.libraries.versions.at("mpi")));
}

}  // namespace

ExitStatus doctor_command(const LaunchRequest& launch) {
  Examination exam;
  const Programs programs = Programs::locate();
  exam.ok("isograd", fmt::format("{}, in {}", version, programs.self.parent_path().string()));
  std::optional<Machine> machine;
  try {
    machine = Machine::probe(programs);
  } catch (const std::exception& error) {
    exam.problem(
        "worker", "does not start",
        fmt::format("{}. Build all of isograd again, or put LibTorch's and MPI's libraries on LD_LIBRARY_PATH.",
                    error.what()));
    return exam.print();
  }
  exam.ok("LibTorch", machine->local.libraries.versions.at("libtorch"));
  exam.ok("MPI", machine->local.libraries.versions.at("mpi"));
  exam.ok("CPU", fmt::format("{}, {}, {}", machine->local.cpu, count_of(machine->local.cores(), "core"),
                             format_bytes(static_cast<double>(machine->local.memory_bytes))));
  examine_gpus(machine->local.libraries, exam);
  examine_python(programs.python, exam);
  examine_settings(exam);
  if (!examine_hosts(programs, launch, *machine, exam)) return exam.print();
  if (fs::exists(programs.judge)) {
    try_a_case(programs, *machine, exam);
  } else {
    exam.problem("judge", "is missing",
                 fmt::format("{} must lie beside isograd; build all of isograd.", programs.judge.string()));
  }
  return exam.print();
}

}  // namespace isograd
