#include <unistd.h>

#include <iostream>

#include "harness/launch/users_job.hpp"
#include "harness/support/error.hpp"
#include "harness/support/secrets.hpp"
#include "harness/support/system.hpp"
#include "harness/support/table.hpp"
#include "harness/telemetry/idleness.hpp"
#include "harness/telemetry/sampler.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/model/saved.hpp"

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

std::optional<std::string> merge_watches(const Strings& paths, bool as_json) {
  std::vector<Json> hosts;
  for (const std::string& path : paths) {
    for (const SavedFile& file : saved_files(path, /*beside_reports=*/false)) {
      if (file.path.filename() != "watch.json") return std::nullopt;
      hosts.push_back(read_saved(file.path));
    }
  }
  if (hosts.empty()) return std::nullopt;
  std::string text;
  size_t with_findings = 0;
  for (const Json& host : hosts) {
    try {
      const Idleness result{host.at("watched"), decode<std::vector<Worker>>(host.at("workers")),
                            decode<std::vector<Finding>>(host.at("findings")),
                            decode<std::optional<std::string>>(host.at("no_verdict"))};
      text += fmt::format("On {}:\n{}\n", printable(host.at("host").get<std::string>()), describe(result));
      with_findings += result.findings.empty() ? 0 : 1;
    } catch (const Json::exception& error) {
      refuse("a watch.json is damaged: {}", printable(error.what()));
    }
  }
  if (as_json) return dump(hosts, 1) + '\n';
  return fmt::format("{}{} of {} had a finding.\n", text, with_findings, count_of(std::ssize(hosts), "host"));
}

int watch_command(const WatchArguments& arguments) {
  const OutputArguments output = for_this_task(arguments.output);
  require_free(output, {"watch.json"});
  const fs::path out = output.out.empty() ? fs::path() : make_folder(output.out);
  Sampler sampler;
  const Sample before = sampler.take();
  Strings uuids;
  for (const GpuReading& gpu : before.gpus) uuids.push_back(gpu.uuid);
  const std::vector<int> gpus = visible_gpus(uuids);
  UsersJob job(arguments.command);
  std::vector<Sample> samples;
  std::vector<ProcessSample> processes;
  for (double interval = arguments.interval; !job.ends_within(interval);) {
    if (gpus.empty()) processes.push_back(sample_processes());
    if (!gpus.empty()) samples.push_back(sampler.take());
    if (thin(samples) || thin(processes)) interval *= 2;
  }
  const Idleness result = gpus.empty() ? judge_processes(processes) : judge_gpus(before, samples, gpus);
  const int ending = job.wait_status();
  int status = job.exit_status();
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
