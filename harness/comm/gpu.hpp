#pragma once

#include "harness/comm/communicator.hpp"

// All that needs CUDA's headers. The build picks gpu_cuda.cpp or gpu_absent.cpp; the rest of the code reaches a
// GPU through LibTorch's device-neutral interfaces.

namespace isograd {

struct Gpu {
  std::string name;
  std::string uuid;  ///< As NVML and nvidia-smi write it.
  int64_t memory_bytes;
  int compute_capability;  ///< 90 for 9.0.
};

struct GpuSupport {
  std::string cuda_version;  ///< Empty in a build without CUDA.
  std::string nccl_version;
  std::vector<Gpu> gpus;  ///< By CUDA ordinal.
  std::string why_none;
};

GpuSupport probe_gpus();

/// NCCL over the ranks of `host`, which hands out the ids.
CommunicatorPtr connect_nccl(const CommunicatorPtr& host, at::Device device);

}  // namespace isograd
