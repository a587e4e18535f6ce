#include "harness/comm/gpu.hpp"
#include "harness/support/error.hpp"

namespace isograd {

GpuSupport probe_cuda() { return {"", "", {}, "this build of isograd has no CUDA"}; }

std::shared_ptr<GpuWorld> connect_nccl(const CommunicatorPtr& /*host*/, at::Device /*device*/,
                                       const CallTracker& /*tracker*/) {
  fail("this build of isograd has no NCCL");
}

}  // namespace isograd
