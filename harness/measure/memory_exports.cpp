// The counting allocator for a Python process, which loads this with ctypes. Both engines then count alike.

#include "harness/measure/memory.hpp"

extern "C" {

void isograd_count_cpu_tensors() { isograd::count_cpu_tensors(); }
int64_t isograd_live_bytes() { return isograd::tensor_memory(c10::kCPU).live; }
int64_t isograd_peak_bytes() { return isograd::tensor_memory(c10::kCPU).peak; }
void isograd_reset_peak() { isograd::reset_peak_memory(c10::kCPU); }
}
