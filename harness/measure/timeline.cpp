#include "harness/measure/timeline.hpp"

#include <ATen/DeviceAccelerator.h>

#include "harness/support/system.hpp"

namespace isograd {

Timeline::Timeline(c10::Device device) : device_(device) {
  mark();
  if (device.is_cpu()) return;
  events_.front().synchronize();
  host_.front() = seconds_now();
}

size_t Timeline::mark() {
  if (!device_.is_cpu())
    events_.emplace_back(device_.type(), c10::EventFlag::BACKEND_DEFAULT)
        .record(at::accelerator::getCurrentStream(device_.index()));
  host_.push_back(seconds_now());
  return host_.size() - 1;
}

std::vector<double> Timeline::times() {
  std::vector<double> times = host_;
  if (!events_.empty()) events_.back().synchronize();
  for (size_t i = 1; i < events_.size(); ++i) times[i] = host_.front() + events_.front().elapsedTime(events_[i]) / 1e3;
  return times;
}

}  // namespace isograd
