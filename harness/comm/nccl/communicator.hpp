#pragma once

#include <nccl.h>

#include <functional>

#include "harness/comm/communicator.hpp"

namespace isograd {

/// A stream for one communicator's calls, beside the stream that computes. This is all that the NCCL backend needs
/// from CUDA, so that a test can put host memory in its place.
class SideStream {
 public:
  virtual ~SideStream() = default;

  virtual cudaStream_t handle() = 0;
  /// What is queued here from now on waits for the computation queued so far.
  virtual void follow_compute() = 0;
  /// The tensor's memory is not reused until what is queued here so far has run.
  virtual void keep_alive(const at::Tensor& tensor) = 0;
  /// Work whose wait() makes later computation wait for what is queued here so far.
  virtual Handle mark() = 0;
};

struct NcclPlatform {
  /// Makes the rank's device current.
  std::function<void()> set_device;
  std::function<std::unique_ptr<SideStream>()> make_stream;
  /// Gives the first member's id to the other members, which are ranks of the world.
  std::function<void(ncclUniqueId& id, const std::vector<int>& members)> share_id;
};

/// Blocks until all ranks have arrived. A thread watches for asynchronous errors and then aborts every group,
/// after which each call throws.
CommunicatorPtr make_nccl_world(int rank, int size, NcclPlatform platform);

}  // namespace isograd
