#pragma once

#include "harness/comm/gpu.hpp"
#include "harness/comm/nccl/side_stream.hpp"

namespace isograd {

/// All that the NCCL backend needs from CUDA and from MPI.
struct NcclPlatform {
  at::Device device;
  /// Makes that device current in the calling thread.
  std::function<void()> set_device;
  std::function<std::unique_ptr<SideStream>()> make_stream;
  /// Gives the first member's id to the other members, which are ranks of the world.
  std::function<void(ncclUniqueId& id, const std::vector<int>& members)> share_id;
  CallTracker tracker;
};

/// Blocks until all ranks have arrived and one sum over them has come out right. A thread watches for asynchronous
/// errors and then aborts every group, after which each call throws. No call's work may outlive the world.
std::shared_ptr<GpuWorld> make_nccl_world(int rank, int size, NcclPlatform platform);

}  // namespace isograd
