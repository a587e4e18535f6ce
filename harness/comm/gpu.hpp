#pragma once

#include <functional>
#include <optional>

#include "harness/comm/communicator.hpp"

// The build picks gpu_cuda.cpp or gpu_absent.cpp for all that needs CUDA's headers. The rest of the code reaches a GPU
// through LibTorch's device-neutral interfaces.

namespace isograd {

struct Gpu {
  std::string name;
  std::string uuid;  ///< As NVML and nvidia-smi write it.
  int64_t memory_bytes;
  int compute_capability;  ///< 90 for 9.0; 0 if it is no CUDA device.
};

struct GpuSupport {
  std::string cuda_version;  ///< Empty in a build without CUDA.
  std::string nccl_version;
  std::vector<Gpu> gpus;  ///< By device index.
  std::string why_none;
  at::DeviceType type = at::kCUDA;
};

/// The devices of LibTorch's accelerator, which is CUDA unless another has been loaded.
GpuSupport probe_gpus();
GpuSupport probe_cuda();

/// A call on a GPU returns once it is queued, so where the host stands says nothing of where the device is stuck.
struct CallTracker {
  /// Numbers the call that is being issued. Numbers ascend.
  std::function<int64_t()> number;
  /// Is told the oldest call that the device has not finished, ten times a second, from another thread.
  std::function<void(std::optional<int64_t>)> report;
};

class GpuWorld : public Communicator {
 public:
  /// Returns the device memory of all subgroups, whose calls must be over. All ranks call it together.
  virtual void free_subgroups() = 0;
};

/// NCCL over the ranks of `host`, which hands out the ids.
std::shared_ptr<GpuWorld> connect_nccl(const CommunicatorPtr& host, at::Device device, const CallTracker& tracker);

}  // namespace isograd
