#pragma once

#include <c10/core/Stream.h>
#include <nccl.h>

#include <string>
#include <vector>

// NCCL on the stand-in device, with threads as ranks, that turns each broken rule into an error:
//
//  - A call only queues. Nothing runs until some thread waits, so a result read without waiting is stale.
//  - A device runs its calls one after another across all communicators, so ranks must issue them in one order.
//  - A send lasts until it is received; transfers match by order, and must agree in count and type. Real NCCL lets
//    up to eight small sends to a peer end before they are received, and so does this if it is asked to.
//  - The ranks of a collective must agree in operation, count, type and reduction. Buffers may overlap only in the
//    documented in-place way.
//  - A call uses its buffers on its stream, so the device's rules on order and on freeing memory apply.
//  - The device must be set before a communicator is made, and two ranks may not share one.
//  - After an error a communicator must be aborted, not destroyed.
//
// Where real NCCL would hang, this reports an asynchronous error as soon as every thread is waiting.

namespace isograd::standin {

/// Forgets everything, and expects this many threads to take part.
void reset(int threads, bool buffers_sends = false);
/// Each thread calls this once it will make no more calls.
void thread_done();
/// The broken rules so far.
std::vector<std::string> violations();
/// Those that have been made, and neither destroyed nor aborted, on all ranks.
int live_communicators();
/// As if a link had failed.
void break_link();

// What CUDA would provide.
void set_device(int device);
cudaStream_t make_stream(const c10::Stream& stream);
/// An event after all that the stream has queued.
int64_t record(cudaStream_t stream);
bool has_passed(cudaStream_t stream, int64_t event);
/// Returns when the event has passed, or the device's communicators have been aborted.
void wait(cudaStream_t stream, int64_t event);

}  // namespace isograd::standin
