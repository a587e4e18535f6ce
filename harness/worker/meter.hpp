#pragma once

#include "harness/comm/logged.hpp"
#include "harness/measure/stopwatch.hpp"
#include "harness/protocol/flight_record.hpp"
#include "harness/trace/manifest.hpp"
#include "harness/worker/slices.hpp"

namespace isograd {

/// Measures a rank's steps, and keeps its flight record.
class Meter : public CallObserver {
 public:
  Meter(at::Device device, FlightRecord& record)
      : device_(device), record_(record), step_(device), waits_(device), bubble_(device) {}

  /// Also resets the peak of memory.
  void begin_step(int step, bool timed);
  /// Also records a timeline, until take_slices().
  void record_slices() { slices_.emplace(device_); }
  /// What the rank does from now on, if a timeline is being recorded.
  void label(const std::string& work);
  std::vector<Slice> take_slices();
  /// Around work that is not part of the step, such as tracing. It must not communicate.
  void pause() { step_.stop(); }
  void resume() { step_.start(); }
  /// Waits for the device, and fills in the timing and the traffic.
  void end_step(trace::Manifest& manifest);

  void joining(const GroupLabel& group) override;
  int64_t issuing(const GroupLabel& group, const Call& call) override;
  void awaiting(int64_t call) override;
  void enter() override { waits_.start(); }
  void leave() override;

 private:
  at::Device device_;
  FlightRecord& record_;
  Stopwatch step_;
  Stopwatch waits_;
  Stopwatch bubble_;
  bool pipelined_ = false;
  bool in_bubble_ = false;
  double started_at_ = 0;
  std::optional<Slices> slices_;
  trace::Traffic traffic_;
};

}  // namespace isograd
