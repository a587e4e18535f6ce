#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "harness/launch/orphans.hpp"
#include "harness/support/error.hpp"
#include "harness/support/secrets.hpp"
#include "harness/support/system.hpp"
#include "harness/support/table.hpp"
#include "harness/telemetry/idleness.hpp"
#include "harness/telemetry/sampler.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

ProcessSample sample_processes() {
  ProcessSample sample{seconds_now(), {}};
  for (const ProcessState& state : descendants_of(getpid()))
    sample.processes.push_back({state, launched_rank(state.pid), allowed_cpus(state.pid)});
  return sample;
}

/// A job may run for weeks, so beyond a limit every other sample goes, and the interval doubles.
template <class Item>
bool thin(std::vector<Item>& samples) {
  constexpr size_t most = 4096;
  if (samples.size() < most) return false;
  for (size_t i = 1; i < most / 2; ++i) samples[i] = std::move(samples[2 * i]);
  samples.resize(most / 2);
  return true;
}

/// Waits for the job's end, for so long at most. A signal for isograd is one for the job.
bool ends_within(Process& job, double seconds) {
  for (const double deadline = seconds_now() + seconds; !job.ends_within(0.02);) {
    // The terminal sends Ctrl-C to the job by itself.
    if (const int number = take_signal(); number != 0 && (number != SIGINT || tcgetpgrp(STDERR_FILENO) != getpgrp()))
      kill(job.pid(), number);
    if (seconds_now() > deadline) return false;
  }
  return true;
}

std::string describe(const Idleness& result) {
  const bool gpus = result.noun == "GPU";
  Table table(
      {">" + result.noun, gpus ? "UUID" : "program", "state", ">busy", gpus ? ">power" : "", ">memory", "processes"});
  for (const Worker& worker : result.workers) {
    table.add({fmt::to_string(worker.number), worker.name, worker.state, cell(worker.busy, format_percent),
               gpus ? cell(worker.watts, [](double watts) { return fixed(watts, 0) + " W"; }) : "",
               cell(worker.memory_bytes, format_bytes), join(worker.pids, " ")});
  }
  std::string text = result.workers.empty() ? "" : table.render() + "\n";
  for (const Finding& finding : result.findings)
    text += wrap(fmt::format("{}: {}", finding.code.text(), finding.message));
  if (result.no_verdict) text += wrap(fmt::format("No verdict: {}.", *result.no_verdict));
  return result.findings.empty() && !result.no_verdict ? text + "Nothing sat idle.\n" : text;
}

}  // namespace

int watch_command(const WatchArguments& arguments) {
  require_free(arguments.output, {"watch.json"});
  const fs::path out = arguments.output.out.empty() ? fs::path() : make_folder(arguments.output.out);
  Sampler sampler;
  const Sample before = sampler.take();
  Strings uuids;
  for (const GpuReading& gpu : before.gpus) uuids.push_back(gpu.uuid);
  const std::vector<int> gpus = visible_gpus(uuids);
  supervise_signals();
  // So that they stay among the descendants that are watched.
  adopt_orphans();
  std::optional<Process> job;
  try {
    // The job goes on if the watcher dies.
    job.emplace(Command{.arguments = arguments.command,
                        .input = STDIN_FILENO,
                        .output = STDOUT_FILENO,
                        .errors = STDERR_FILENO,
                        .signal_if_orphaned = 0,
                        .own_group = false});
  } catch (const std::runtime_error& error) {
    refuse("{}", error.what());
  }
  std::vector<Sample> samples;
  std::vector<ProcessSample> processes;
  for (double interval = arguments.interval; !ends_within(*job, interval);) {
    if (gpus.empty()) processes.push_back(sample_processes());
    if (!gpus.empty()) samples.push_back(sampler.take());
    if (thin(samples) || thin(processes)) interval *= 2;
  }
  const Idleness result = gpus.empty() ? judge_processes(processes) : judge_gpus(before, samples, gpus);
  const int ending = job->wait();
  int status = WIFSIGNALED(ending) ? 128 + WTERMSIG(ending) : WEXITSTATUS(ending);
  std::cerr << "\nisograd watch: on " << printable(host_name()) << ", the job " << describe_ending(ending) << ".\n";
  if (gpus.empty())
    std::cerr << wrap(fmt::format("Its processes were watched, since {}.",
                                  before.missing.contains("gpus") ? before.missing.at("gpus") : "it may use no GPU"));
  std::cerr << describe(result);
  if (status == 0 && result.no_verdict) status = static_cast<int>(ExitStatus::NoVerdict);
  if (ending == 0 && !result.findings.empty()) status = static_cast<int>(ExitStatus::Failed);
  if (out.empty()) return status;
  Json command = arguments.command;
  Secrets::own().hide_in(command);
  write_atomically(out / "watch.json", dump({{"format", "isograd-watch"},
                                             {"version", 1},
                                             {"host", host_name()},
                                             {"command", command},
                                             {"exit_status", status},
                                             {"watched", result.noun},
                                             {"workers", encode(result.workers)},
                                             {"findings", encode(result.findings)},
                                             {"no_verdict", encode(result.no_verdict)}},
                                            1) +
                                           "\n");
  return status;
}

}  // namespace isograd
