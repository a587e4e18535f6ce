#include "harness/measure/stopwatch.hpp"

#include <ATen/DeviceAccelerator.h>

#include "harness/support/system.hpp"

namespace isograd {

void Stopwatch::mark(int sign) {
  sum_.cpu_seconds += sign * cpu_seconds_now();
  if (device_.is_cpu()) {
    sum_.seconds += sign * seconds_now();
    return;
  }
  if (used_ == events_.size()) events_.emplace_back(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
  events_[used_++].record(at::accelerator::getCurrentStream(device_.index()));
}

Stopwatch::Reading Stopwatch::take() {
  if (used_ > 0) {
    const double asked_at = seconds_now();
    events_[used_ - 1].synchronize();
    sum_.queued_seconds = seconds_now() - asked_at;
  }
  for (size_t i = 0; i + 1 < used_; i += 2) sum_.seconds += events_[i].elapsedTime(events_[i + 1]) / 1e3;
  used_ = 0;
  return std::exchange(sum_, {});
}

}  // namespace isograd
