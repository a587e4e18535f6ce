#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>

#include <cstring>

#include "harness/comm/gpu.hpp"
#include "harness/comm/nccl/communicator.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

std::string uuid_text(const cudaUUID_t& uuid) {
  std::string text = "GPU";
  int index = 0;
  for (const char byte : uuid.bytes) {
    const bool starts_group = index == 0 || (index >= 4 && index <= 10 && index % 2 == 0);
    text += fmt::format("{}{:02x}", starts_group ? "-" : "", static_cast<unsigned char>(byte));
    ++index;
  }
  return text;
}

}  // namespace

GpuSupport probe_cuda() {
  GpuSupport support;
  int version = 0;
  ncclGetVersion(&version);
  support.nccl_version = fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
  support.cuda_version = fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION / 10 % 100);
  int count = 0;
  cudaError_t status = cudaGetDeviceCount(&count);
  for (int ordinal = 0; status == cudaSuccess && ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    status = cudaGetDeviceProperties(&properties, ordinal);
    support.gpus.push_back({properties.name, uuid_text(properties.uuid),
                            static_cast<int64_t>(properties.totalGlobalMem), properties.major * 10 + properties.minor});
  }
  if (!at::detail::getCUDAHooks().isBuilt()) {
    support.why_none = "libtorch_cuda is not loaded, probably because the linker dropped it";
  } else if (status != cudaSuccess || count == 0) {
    support.why_none = fmt::format("CUDA finds no GPU ({})", cudaGetErrorString(status));
  }
  if (!support.why_none.empty()) support.gpus.clear();
  return support;
}

std::shared_ptr<GpuWorld> connect_nccl(const CommunicatorPtr& host, at::Device device, const CallTracker& tracker) {
  // Forced, since LibTorch otherwise puts off the switch until its next allocation.
  const auto set_device = [device] { c10::cuda::set_device(device.index(), /*force=*/true); };
  const auto make_stream = [device] {
    const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index());
    return std::make_unique<SideStream>(stream.unwrap(), stream.stream());
  };
  const auto share_id = [host](ncclUniqueId& id, const std::vector<int>& members) {
    // Only the first member's id is not zero.
    const at::Tensor bytes = at::from_blob(&id, {sizeof id}, at::kByte);
    host->subgroup("nccl-id", members)->all_reduce(bytes, Reduction::Max)->wait();
  };
  return make_nccl_world(host->rank(), host->size(), {device, set_device, make_stream, share_id, tracker});
}

}  // namespace isograd
