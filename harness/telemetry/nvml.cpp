#include "harness/telemetry/nvml.hpp"

#include <dlfcn.h>

#include <array>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

void* load() {
  constexpr const char* name = "libnvidia-ml.so.1";
  // A keeper on another host gets LD_LIBRARY_PATH only after the loader has read it.
  for (const std::string& folder : split(environment_variable("LD_LIBRARY_PATH").value_or(""), ':')) {
    if (void* library =
            folder.starts_with('/') ? dlopen(fmt::format("{}/{}", folder, name).c_str(), RTLD_NOW) : nullptr)
      return library;
  }
  return dlopen(name, RTLD_NOW);
}

}  // namespace

template <class Function>
Function* Nvml::symbol(const char* name) const {
  void* address = dlsym(library_, name);
  if (address == nullptr) fail("NVML has no {}", name);
  return reinterpret_cast<Function*>(address);
}

template <class... Arguments>
void Nvml::call(const char* name, Arguments... arguments) const {
  const int code = symbol<int(Arguments...)>(name)(arguments...);
  if (code != 0) fail("{} answers {}", name, quote(symbol<const char*(int)>("nvmlErrorString")(code)));
}

Nvml::Nvml() : library_(load()) {
  if (library_ == nullptr) fail("NVML cannot be loaded: {}", dlerror());
  call("nvmlInit_v2");
  unsigned count = 0;
  call("nvmlDeviceGetCount_v2", &count);
  for (unsigned index = 0; index < count; ++index) {
    void* handle = nullptr;
    // The count includes GPUs that a container or a cgroup keeps from this process.
    if (symbol<int(unsigned, void**)>("nvmlDeviceGetHandleByIndex_v2")(index, &handle) != 0) continue;
    const auto text = [&](const char* query) {
      std::array<char, 96> buffer{};
      call(query, handle, buffer.data(), static_cast<unsigned>(buffer.size()));
      return std::string(buffer.data());
    };
    devices_.push_back({handle, text("nvmlDeviceGetUUID"), text("nvmlDeviceGetName")});
  }
}

const Nvml::Device& Nvml::find(const std::string& uuid) const {
  const auto found = std::ranges::find(devices_, uuid, &Device::uuid);
  if (found == devices_.end()) fail("NVML does not know {}", quote(uuid));
  return *found;
}

std::vector<GpuProcess> Nvml::processes(const Device& device) const {
  struct Info {
    unsigned pid;
    uint64_t memory;
    std::array<unsigned, 2> instances;
  };
  std::vector<Info> infos(256);
  auto count = static_cast<unsigned>(infos.size());
  call("nvmlDeviceGetComputeRunningProcesses_v3", device.handle, &count, infos.data());
  infos.resize(count);
  std::vector<GpuProcess> found;
  for (const Info& info : infos) {
    found.push_back({static_cast<int>(info.pid),
                     info.memory == UINT64_MAX ? std::nullopt : std::optional(static_cast<int64_t>(info.memory))});
  }
  return found;
}

GpuReading Nvml::read(const Device& device) const {
  GpuReading reading;
  reading.uuid = device.uuid;
  const auto attempt = [&](const char* key, auto& figure, auto query) {
    try {
      figure = query();
    } catch (const std::runtime_error& error) {
      reading.missing[key] = error.what();
    }
  };
  const auto ask = [&](const char* query, auto answer) {
    call(query, device.handle, &answer);
    return answer;
  };
  // Of GPU and memory; of total, free and used.
  attempt("utilisation", reading.utilisation,
          [&] { return ask("nvmlDeviceGetUtilizationRates", std::array<unsigned, 2>{})[0] / 100.0; });
  attempt("memory_bytes", reading.memory_bytes,
          [&] { return static_cast<double>(ask("nvmlDeviceGetMemoryInfo", std::array<uint64_t, 3>{})[2]); });
  attempt("watts", reading.watts, [&] { return ask("nvmlDeviceGetPowerUsage", 0U) / 1e3; });
  attempt("limit_watts", reading.limit_watts, [&] { return power_limit(device) / 1e3; });
  attempt("joules", reading.joules,
          [&] { return static_cast<double>(ask("nvmlDeviceGetTotalEnergyConsumption", uint64_t{0})) / 1e3; });
  // The power cap, the hardware's slowdown, both thermal slowdowns, and the power brake.
  constexpr uint64_t held_down = 0x4U | 0x8U | 0x20U | 0x40U | 0x80U;
  attempt("throttled", reading.throttled,
          [&] { return (ask("nvmlDeviceGetCurrentClocksThrottleReasons", uint64_t{0}) & held_down) != 0 ? 1.0 : 0.0; });
  attempt("processes", reading.processes, [&] { return processes(device); });
  return reading;
}

std::string Nvml::driver_version() const {
  std::array<char, 96> buffer{};
  call("nvmlSystemGetDriverVersion", buffer.data(), static_cast<unsigned>(buffer.size()));
  return buffer.data();
}

std::string Nvml::link(const Device& from, const Device& to) const {
  if (from.handle == to.handle) return "X";
  constexpr int by_nvlink = 2;
  int status = -1;
  if (symbol<int(void*, void*, int, int*)>("nvmlDeviceGetP2PStatus")(from.handle, to.handle, by_nvlink, &status) == 0 &&
      status == 0)
    return "NVLink";
  unsigned level = 0;
  call("nvmlDeviceGetTopologyCommonAncestor", from.handle, to.handle, &level);
  constexpr std::array names = {"PIX", "PIX", "PXB", "PHB", "NODE", "SYS"};
  return names.at(std::min<size_t>(level / 10, names.size() - 1));
}

unsigned Nvml::power_limit(const Device& device) const {
  unsigned limit = 0;
  call("nvmlDeviceGetPowerManagementLimit", device.handle, &limit);
  return limit;
}

std::pair<unsigned, unsigned> Nvml::power_limit_range(const Device& device) const {
  std::pair<unsigned, unsigned> range;
  call("nvmlDeviceGetPowerManagementLimitConstraints", device.handle, &range.first, &range.second);
  return range;
}

void Nvml::set_power_limit(const Device& device, unsigned limit) const {
  call("nvmlDeviceSetPowerManagementLimit", device.handle, limit);
}

}  // namespace isograd
