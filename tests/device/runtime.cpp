// The stand-in's streams, events and memory.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "tests/device/standin.hpp"

namespace isograd::standin_device {
namespace {

using StreamKey = std::pair<c10::DeviceIndex, c10::StreamId>;

StreamKey key_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

/// How many of each stream's kernels are known to have ended.
struct Clock {
  void merge(const Clock& other) {
    for (const auto& [stream, count] : other.counts) counts[stream] = std::max(counts[stream], count);
  }
  bool has_seen(const StreamKey& stream, int64_t count) const {
    return counts.contains(stream) && counts.at(stream) >= count;
  }

  std::map<StreamKey, int64_t> counts;
};

struct Event {
  Clock clock;
  StreamKey stream;
  std::chrono::steady_clock::time_point time;
  bool timed;
};

struct Block {
  struct Span {
    uintptr_t begin;
    uintptr_t end;
    Access access;

    auto operator<=>(const Span&) const = default;
  };

  std::shared_ptr<void> host;
  size_t bytes;
  StreamKey owner;
  std::map<StreamKey, std::map<Span, int64_t>> uses = {};  ///< With the stream's count at the latest.
};

struct Machine {
  std::mutex mutex;
  std::map<StreamKey, Clock> streams;
  std::map<uintptr_t, Block> blocks;
  std::map<c10::DeviceIndex, c10::CachingDeviceAllocator::DeviceStats> stats;
  c10::StreamId last_stream = 0;
};

struct Thread {
  c10::DeviceIndex device = 0;
  std::map<c10::DeviceIndex, c10::StreamId> streams;
  Clock clock;
  std::string late_error;  ///< A free cannot throw.
};

// Neither is ever destroyed, since tensors are freed until the very end.
Machine& machine() {
  static Machine& instance = *std::make_unique<Machine>().release();
  return instance;
}

Thread& thread() {
  thread_local Thread& instance = *std::make_unique<Thread>().release();
  return instance;
}

/// The stream's clock for what this thread queues next. The caller holds the lock.
Clock& clock_of(const StreamKey& stream) {
  Clock& clock = machine().streams[stream];
  clock.merge(thread().clock);
  return clock;
}

c10::DeviceIndex index_of(c10::Device device) { return device.has_index() ? device.index() : thread().device; }

c10::Stream stream_on(c10::DeviceIndex device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(type, device), id);
}

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return standin_device::type; }
  c10::DeviceIndex deviceCount() const noexcept override {
    const char* count = std::getenv("STANDIN_DEVICES");
    return static_cast<c10::DeviceIndex>(count == nullptr ? 1 : std::strtol(count, nullptr, 10));
  }

  c10::Device getDevice() const override { return {type(), thread().device}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override { thread().device = index_of(device); }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(index_of(device) < deviceCount(), "there is no ", device);
    uncheckedSetDevice(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    setDevice(device);
    return old;
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(index_of(device), 0); }
  c10::Stream getStream(c10::Device device) const override {
    return stream_on(index_of(device), thread().streams[index_of(device)]);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    const std::scoped_lock lock(machine().mutex);
    return stream_on(index_of(device), ++machine().last_stream);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device_index(), std::exchange(thread().streams[stream.device_index()], stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const std::scoped_lock lock(machine().mutex);
    thread().clock.merge(machine().streams[key_of(stream)]);
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    const std::scoped_lock lock(machine().mutex);
    for (const auto& [stream, clock] : machine().streams) {
      if (stream.first == index_of({type(), device})) thread().clock.merge(clock);
    }
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device, c10::EventFlag flag) const override {
    TORCH_CHECK(device < 0 || device == stream.device_index(), "an event was recorded on two devices");
    destroyEvent(*event, device);
    const std::scoped_lock lock(machine().mutex);
    Clock& clock = clock_of(key_of(stream));
    ++clock.counts[key_of(stream)];
    const bool timed = flag == c10::EventFlag::BACKEND_DEFAULT;
    *event = std::make_unique<Event>(Event{clock, key_of(stream), std::chrono::steady_clock::now(), timed}).release();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    const std::unique_ptr<Event> owned(static_cast<Event*>(event));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const std::scoped_lock lock(machine().mutex);
    if (event != nullptr) clock_of(key_of(stream)).merge(static_cast<Event*>(event)->clock);
  }
  bool queryEvent(void* event) const override {
    const auto* own = static_cast<Event*>(event);
    return own == nullptr || thread().clock.has_seen(own->stream, own->clock.counts.at(own->stream));
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) thread().clock.merge(static_cast<Event*>(event)->clock);
  }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*device*/) const override {
    const Event& start = *static_cast<Event*>(first);
    const Event& end = *static_cast<Event*>(second);
    TORCH_CHECK(start.timed && end.timed, "an event was timed that was not made for it");
    TORCH_CHECK(queryEvent(first) && queryEvent(second), "an event was timed before the host had waited for it");
    return std::chrono::duration<double, std::milli>(end.time - start.time).count();
  }
};

/// Counts as CUDA's caching allocator does: blocks are rounded up, and what is reserved stays so until emptyCache().
class Allocator : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(type, thread().device);
    if (bytes == 0) return {nullptr, device};
    const std::shared_ptr<void> host(c10::alloc_cpu(bytes), c10::free_cpu);
    std::memset(host.get(), 0xff, bytes);
    constexpr uintptr_t out_of_reach = uintptr_t{1} << 54U;
    const uintptr_t address = std::bit_cast<uintptr_t>(host.get()) | out_of_reach;
    const std::scoped_lock lock(machine().mutex);
    machine().blocks.emplace(address, Block{host, bytes, {device.index(), thread().streams[device.index()]}});
    auto& stats = machine().stats[device.index()];
    stats.requested_bytes.front().increase(bytes);
    stats.allocated_bytes.front().increase(rounded(bytes));
    while (stats.reserved_bytes.front().current < stats.allocated_bytes.front().current)
      stats.reserved_bytes.front().increase(segment);
    return {std::bit_cast<void*>(address), std::bit_cast<void*>(address), &release, device};
  }

  void copy_data(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the stand-in has no copy-on-write storage");
  }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {
    TORCH_CHECK(false, "the stand-in has no recordStream, which would delay the reuse of memory");
  }
  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t /*pool*/) override {
    const std::scoped_lock lock(machine().mutex);
    for (auto& [device, stats] : machine().stats) {
      while (stats.reserved_bytes.front().current - segment >= stats.allocated_bytes.front().current)
        stats.reserved_bytes.front().decrease(segment);
    }
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const std::scoped_lock lock(machine().mutex);
    return machine().stats[device];
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override { reset(device, &Stat::reset_accumulated); }
  void resetPeakStats(c10::DeviceIndex device) override { reset(device, &Stat::reset_peak); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    constexpr size_t total = size_t{16} << 30U;
    return {total - getDeviceStats(index_of({type, device})).reserved_bytes.front().current, total};
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  static constexpr int64_t segment = 2 << 20;

  static size_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }

  static void reset(c10::DeviceIndex device, void (Stat::*how)()) {
    const std::scoped_lock lock(machine().mutex);
    auto& stats = machine().stats[device];
    for (auto* pools : {&stats.requested_bytes, &stats.allocated_bytes, &stats.reserved_bytes}) (pools->front().*how)();
  }

  static void release(void* data) {
    const std::scoped_lock lock(machine().mutex);
    const auto node = machine().blocks.extract(std::bit_cast<uintptr_t>(data));
    const Block& block = node.mapped();
    const Clock& reuse = clock_of(block.owner);
    for (const auto& [stream, spans] : block.uses) {
      for (const auto& [span, count] : spans) {
        if (!reuse.has_seen(stream, count))
          thread().late_error = "memory was freed while another stream may still use it";
      }
    }
    auto& stats = machine().stats[block.owner.first];
    stats.requested_bytes.front().decrease(block.bytes);
    stats.allocated_bytes.front().decrease(rounded(block.bytes));
  }
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return Guard().deviceCount(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

[[gnu::constructor]] void register_backend() {
  c10::register_privateuse1_backend("standin");
  const c10::impl::DeviceGuardImplRegistrar guard(type, std::make_unique<Guard>().release());
  c10::SetAllocator(type, std::make_unique<Allocator>().release());
  at::RegisterPrivateUse1HooksInterface(std::make_unique<Hooks>().release());
}

}  // namespace

std::shared_ptr<void> use(const c10::Stream& stream, const void* data, size_t bytes, Access access) {
  const std::string late_error = std::exchange(thread().late_error, "");
  TORCH_CHECK(late_error.empty(), late_error);
  if (bytes == 0) return nullptr;
  const auto begin = std::bit_cast<uintptr_t>(data);
  const std::scoped_lock lock(machine().mutex);
  auto found = machine().blocks.upper_bound(begin);
  TORCH_CHECK(found != machine().blocks.begin(), "a kernel was given memory that is no device's");
  auto& [address, block] = *--found;
  TORCH_CHECK(begin + bytes <= address + block.bytes, "a kernel reaches beyond its memory");
  TORCH_CHECK(block.owner.first == stream.device_index(), "a kernel was given another device's memory");
  Clock& clock = clock_of(key_of(stream));
  for (const auto& [other, spans] : block.uses) {
    if (other == key_of(stream)) continue;
    for (const auto& [span, count] : spans) {
      const bool conflicts =
          span.begin < begin + bytes && begin < span.end && (access == Access::Write || span.access == Access::Write);
      TORCH_CHECK(!conflicts || clock.has_seen(other, count), "no event orders a ",
                  access == Access::Read ? "read" : "write", " on stream ", stream.id(), " after a ",
                  span.access == Access::Read ? "read" : "write", " on stream ", other.second);
    }
  }
  block.uses[key_of(stream)][{begin, begin + bytes, access}] = ++clock.counts[key_of(stream)];
  return {block.host, static_cast<std::byte*>(block.host.get()) + (begin - address)};
}

}  // namespace isograd::standin_device
