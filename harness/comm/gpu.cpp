#include "harness/comm/gpu.hpp"

#include <ATen/DeviceAccelerator.h>

#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {

GpuSupport probe_gpus() {
  const at::DeviceType type = at::accelerator::getAccelerator().value_or(at::kCUDA);
  if (type == at::kCUDA) return probe_cuda();
  const std::string name = c10::DeviceTypeName(type, /*lower_case=*/true);
  GpuSupport support{"", "", {}, "", type};
  for (at::DeviceIndex index = 0; index < at::accelerator::deviceCount(); ++index) {
    support.gpus.push_back({name, fmt::format("{}-{}-{}", name, host_name(), +index),
                            static_cast<int64_t>(at::accelerator::getMemoryInfo(index).second), 0});
  }
  if (support.gpus.empty()) support.why_none = fmt::format("LibTorch finds no {} device", name);
  return support;
}

}  // namespace isograd
