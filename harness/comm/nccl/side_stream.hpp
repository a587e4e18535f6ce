#pragma once

#include <c10/core/Event.h>
#include <nccl.h>

#include "harness/comm/communicator.hpp"

namespace isograd {

/// A point in a side stream. Its wait() makes later computation wait for it, and does not block the host.
class Marker : public Work {
 public:
  /// Whether the device has got there. Any thread may ask.
  virtual bool passed() = 0;
};

/// A stream for one communicator's calls, beside the stream that computes.
class SideStream {
 public:
  /// `handle` is the same stream, as NCCL takes it.
  SideStream(c10::Stream stream, cudaStream_t handle) : stream_(stream), handle_(handle) {}
  virtual ~SideStream() = default;

  cudaStream_t handle() const { return handle_; }
  /// What is queued here from now on waits for the computation queued so far.
  virtual void follow_compute();
  /// The point after what is queued here so far.
  virtual std::shared_ptr<Marker> mark();

 private:
  c10::Stream stream_;
  cudaStream_t handle_;
  c10::Event ready_{stream_.device_type()};
};

}  // namespace isograd
