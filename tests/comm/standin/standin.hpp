#pragma once

#include <nccl.h>

#include <memory>
#include <string>
#include <vector>

// NCCL on host memory, with threads as ranks, that turns each broken rule into an error:
//
//  - A call only queues. Nothing runs until some thread waits, so a result read without waiting is stale.
//  - A device runs its calls one after another across all communicators, so ranks must issue them in one order.
//  - A send lasts until it is received; transfers match by order, and must agree in count and type.
//  - The ranks of a collective must agree in operation, count, type and reduction. Buffers may overlap only in the
//    documented in-place way.
//  - A call's stream must have been ordered after the computation, and its buffers kept alive.
//  - The device must be set before a communicator is made, and two ranks may not share one.
//  - After an error a communicator must be aborted, not destroyed.
//
// Where real NCCL would hang, this reports an asynchronous error as soon as every thread is waiting.

namespace isograd::standin {

/// Forgets everything, and expects this many threads to take part.
void reset(int threads);
/// Each thread calls this once it will make no more calls.
void thread_done();
/// The broken rules so far.
std::vector<std::string> violations();
/// As if a link had failed.
void break_link();

// What CUDA would provide.
void set_device(int device);
cudaStream_t make_stream();
void follow_compute(cudaStream_t stream);
/// `owner` is held until the stream's latest call has run.
void keep_alive(cudaStream_t stream, const void* data, std::shared_ptr<void> owner);
/// An event after all that the stream has queued.
int64_t record(cudaStream_t stream);
/// Returns when the event has passed, or the device's communicators have been aborted.
void wait(cudaStream_t stream, int64_t event);

}  // namespace isograd::standin
