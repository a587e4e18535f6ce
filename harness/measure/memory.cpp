#include "harness/measure/memory.hpp"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>

namespace isograd {
namespace {

class CountingAllocator : public c10::Allocator {
 public:
  static CountingAllocator& instance() {
    static CountingAllocator allocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    // The size goes in front of the data: oneDNN frees by the data's address alone.
    auto* block = static_cast<std::byte*>(c10::alloc_cpu(bytes + c10::gAlignment));
    const auto size = static_cast<int64_t>(bytes);
    std::memcpy(block, &size, sizeof size);
    const int64_t now = live += size;
    for (int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
    }
    void* data = block + c10::gAlignment;
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  std::atomic<int64_t> live = 0;
  std::atomic<int64_t> peak = 0;

 private:
  static void release(void* data) {
    if (data == nullptr) return;
    std::byte* block = static_cast<std::byte*>(data) - c10::gAlignment;
    int64_t size = 0;
    std::memcpy(&size, block, sizeof size);
    instance().live -= size;
    c10::free_cpu(block);
  }
};

}  // namespace

void count_cpu_tensors() { c10::SetCPUAllocator(&CountingAllocator::instance(), /*priority=*/1); }

MemoryUse tensor_memory(c10::Device device) {
  if (device.is_cpu()) return {CountingAllocator::instance().live, CountingAllocator::instance().peak};
  const auto stats = at::accelerator::getDeviceStats(device.index());
  // A reused block counts as allocated with up to 1 MB more than was asked for, and which block a tensor gets changes
  // from step to step. But the cudaMallocAsync backend counts no requests.
  const bool counts_requests = stats.requested_bytes.front().allocated > 0;
  const auto& all_pools = (counts_requests ? stats.requested_bytes : stats.allocated_bytes).front();
  return {all_pools.current, all_pools.peak, stats.reserved_bytes.front().peak};
}

void reset_peak_memory(c10::Device device) {
  if (device.is_cpu()) {
    CountingAllocator::instance().peak = CountingAllocator::instance().live.load();
  } else {
    at::accelerator::resetPeakStats(device.index());
  }
}

}  // namespace isograd
