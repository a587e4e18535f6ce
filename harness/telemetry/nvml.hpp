#pragma once

#include "harness/telemetry/sample.hpp"

namespace isograd {

/// NVML comes with the driver, so it is loaded at run time. Every method but read() throws if NVML refuses.
class Nvml {
 public:
  Nvml();

  struct Device {
    void* handle;
    std::string uuid;
    std::string name;
  };
  const std::vector<Device>& devices() const { return devices_; }
  const Device& find(const std::string& uuid) const;

  GpuReading read(const Device& device) const;
  std::string driver_version() const;
  /// "X" for the same GPU, "NVLink", or the farthest part of the PCIe tree between them: PIX, PXB, PHB, NODE or SYS.
  std::string link(const Device& from, const Device& to) const;

  // In milliwatts. A limit needs root, and outlives this process.
  unsigned power_limit(const Device& device) const;
  std::pair<unsigned, unsigned> power_limit_range(const Device& device) const;
  void set_power_limit(const Device& device, unsigned limit) const;

 private:
  template <class Function>
  Function* symbol(const char* name) const;
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const;
  std::vector<GpuProcess> processes(const Device& device) const;

  void* library_;
  std::vector<Device> devices_;
};

}  // namespace isograd
