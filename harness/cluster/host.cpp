#include "harness/cluster/host.hpp"

#include <sys/utsname.h>

#include <fstream>

#include "harness/cluster/build_facts.hpp"
#include "harness/support/error.hpp"
#include "harness/support/process.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/nvml.hpp"
#include "harness/telemetry/processes.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return trim(line.substr(line.find(':') + 1));
  }
  return "unknown CPU";
}

void ask_nvml(Host& host) {
  const Nvml nvml;
  if (host.gpu_uuids.empty()) {
    Strings all;
    for (const Nvml::Device& device : nvml.devices()) all.push_back(device.uuid);
    for (const int index : visible_gpus(all)) host.gpu_uuids.push_back(all[index]);
  }
  std::vector<Strings> links;
  for (const std::string& from : host.gpu_uuids) {
    links.emplace_back();
    for (const std::string& to : host.gpu_uuids) links.back().push_back(nvml.link(nvml.find(from), nvml.find(to)));
  }
  host.gpu_links = links;
  host.libraries.versions["driver"] = nvml.driver_version();
}

}  // namespace

Host Host::here(const fs::path& worker) {
  const Output answer = run_briefly({worker, "--probe"}, "", without_ucx());
  if (answer.status != 0)
    fail("{} {}: {}", worker.string(), describe_ending(answer.status), printable(trim(answer.errors)));
  utsname names{};
  uname(&names);
  Host host;
  host.name = host_name();
  host.version = isograd::version;
  host.system = fmt::format("{} {} {}", names.sysname, names.release, names.machine);
  host.cpu = cpu_name();
  host.core_sets[cores_identity()] = usable_cores();
  host.memory_bytes = usable_memory();
  host.addresses = own_addresses();
  host.libraries = decode<Probe>(Json::parse(answer.text));
  for (const ProbedGpu& gpu : host.libraries.gpus) host.gpu_uuids.push_back(gpu.uuid);
  try {
    ask_nvml(host);
  } catch (const std::runtime_error&) {
    // Without NVML the links stay unknown, which the report says.
    return host;
  }
  return host;
}

void Host::merge(const Host& other) {
  core_sets.insert(other.core_sets.begin(), other.core_sets.end());
  for (const ProbedGpu& gpu : other.libraries.gpus) {
    if (std::ranges::count(libraries.gpus, gpu.uuid, &ProbedGpu::uuid) == 0) libraries.gpus.push_back(gpu);
  }
  for (const std::string& uuid : other.gpu_uuids) {
    if (!contains(gpu_uuids, uuid)) gpu_uuids.push_back(uuid);
  }
  if (gpu_links.size() != gpu_uuids.size()) gpu_links.clear();
}

int Host::cores() const {
  int sum = 0;
  for (const auto& [set, count] : core_sets) sum += count;
  return sum;
}

}  // namespace isograd
