#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <deque>
#include <vector>

namespace isograd {

/// Moments on a device's compute stream, as times on the host's monotonic clock.
class Timeline {
 public:
  /// Waits for the device, to set its clock against the host's.
  explicit Timeline(c10::Device device);

  /// Returns the moment's index.
  size_t mark();
  /// Of all moments so far. Waits for the device.
  std::vector<double> times();

 private:
  c10::Device device_;
  std::vector<double> host_;
  std::deque<c10::Event> events_;
};

}  // namespace isograd
