#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <optional>

namespace isograd {

/// Puts a counting allocator behind all CPU tensors made from now on. CUDA's allocator counts by itself.
void count_cpu_tensors();

struct MemoryUse {
  int64_t live;
  int64_t peak;
  /// The most that a GPU's caching allocator held, in use or not, since the peak was reset.
  std::optional<int64_t> reserved = {};
};

/// Bytes of tensors, as they were asked for: kernels' scratch tensors too, but not the libraries' own buffers.
MemoryUse tensor_memory(c10::Device device);
void reset_peak_memory(c10::Device device);

}  // namespace isograd
