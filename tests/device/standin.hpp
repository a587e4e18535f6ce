#pragma once

#include <c10/core/Stream.h>

#include <memory>

// A LibTorch accelerator named "standin" that computes on the CPU, and turns into errors what would go wrong on a GPU.
// Loading the library registers it, with as many devices as STANDIN_DEVICES says, or one.
//
//  - An operation may not mix devices, except as CUDA allows: in copies, with scalars, and with indices.
//  - Two streams may not touch the same bytes, one of them writing, unless events or the host order them.
//  - Memory may not be freed until the stream that allocated it is ordered after its other uses.
//  - The host cannot read through a device's pointers, which lie outside its address space.
//  - New memory holds NaNs.
//
// Work is done as soon as it is queued. Order is judged by vector clocks, and so does not depend on timing: an event
// counts as pending for a thread until that thread has synchronised with it.

namespace isograd::standin_device {

constexpr c10::DeviceType type = c10::DeviceType::PrivateUse1;

enum class Access { Read, Write };

/// Notes that a kernel on the stream uses these bytes of a device, and gives their address on the host, which stays
/// valid as long as the result. Throws if that breaks a rule, or if a free has.
std::shared_ptr<void> use(const c10::Stream& stream, const void* data, size_t bytes, Access access);

}  // namespace isograd::standin_device
