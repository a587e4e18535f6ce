#pragma once

#include "harness/telemetry/nvml.hpp"
#include "harness/telemetry/rapl.hpp"

namespace isograd {

/// Reads all that this host offers, and says why the rest is missing.
class Sampler {
 public:
  Sampler();

  Sample take();
  const std::optional<Nvml>& nvml() const { return nvml_; }
  bool has_source() const { return nvml_ || rapl_; }

 private:
  std::optional<Nvml> nvml_;
  std::optional<Rapl> rapl_;
  std::map<std::string, std::string> missing_;
};

/// From ISOGRAD_ASSUME_GPUS, which lets CPU ranks exercise the telemetry and the power sweep.
Strings assumed_gpus();

/// As CUDA reads CUDA_VISIBLE_DEVICES: indices or the starts of UUIDs, up to the first entry that is neither.
std::vector<int> visible_gpus(const Strings& uuids);

}  // namespace isograd
