#include "harness/comm/gpu.hpp"
#include "harness/support/error.hpp"

namespace isograd {

GpuSupport probe_gpus() { return {"", "", {}, "this build of isograd has no CUDA"}; }

CommunicatorPtr connect_nccl(const CommunicatorPtr& /*host*/, at::Device /*device*/) {
  fail("this build of isograd has no NCCL");
}

}  // namespace isograd
