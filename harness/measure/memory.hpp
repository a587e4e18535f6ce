#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace isograd {

/// Puts a counting allocator behind all CPU tensors made from now on. CUDA's allocator counts by itself.
void count_cpu_tensors();

struct MemoryUse {
  int64_t live;
  int64_t peak;
};

/// Bytes of tensors, as the allocator sees them: kernels' scratch tensors too, but not the libraries' own buffers.
MemoryUse tensor_memory(c10::Device device);
void reset_peak_memory(c10::Device device);

}  // namespace isograd
