#pragma once

#include <c10/core/Event.h>

#include <deque>
#include <optional>

namespace isograd {

/// Sums intervals of a device's time. A GPU runs behind the host, so its intervals are timed with events on the
/// stream that computes.
class Stopwatch {
 public:
  explicit Stopwatch(c10::Device device) : device_(device) {}

  struct Reading {
    double seconds = 0;
    double cpu_seconds = 0;
    std::optional<double> queued_seconds;  ///< How long take() had to wait for a GPU.
  };

  void start() { mark(-1); }
  void stop() { mark(1); }
  /// Waits for the device, and starts again from zero.
  Reading take();

 private:
  void mark(int sign);

  c10::Device device_;
  Reading sum_;
  std::deque<c10::Event> events_;  ///< Starts and stops in turn, reused from reading to reading.
  size_t used_ = 0;
};

}  // namespace isograd
