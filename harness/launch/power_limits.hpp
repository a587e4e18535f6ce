#pragma once

#include "harness/launch/machine.hpp"
#include "harness/launch/process.hpp"

namespace isograd {

/// The hidden command of the process that changes the limits.
constexpr const char* limit_holder_command = "hold-power-limits";
/// Sets each limit that it reads on these GPUs, and puts the original ones back when its input ends.
int hold_power_limits(const std::vector<std::string>& uuids);

/// Some GPUs' power limits, for as long as this lives. A process of its own changes them, and outlives isograd just
/// long enough to put them back, even if isograd is killed.
class PowerLimits {
 public:
  /// Throws at once if the limits may not be changed.
  PowerLimits(const Programs& programs, const std::vector<std::string>& uuids);
  PowerLimits(const PowerLimits&) = delete;
  PowerLimits& operator=(const PowerLimits&) = delete;
  ~PowerLimits();

  /// What all the GPUs allow.
  double least_watts() const { return least_watts_; }
  double most_watts() const { return most_watts_; }
  /// Empty for the original limits.
  void set(std::optional<double> watts);

 private:
  Json answer();

  Pipe requests_;
  Pipe answers_;
  Process holder_;
  double least_watts_ = 0;
  double most_watts_ = 0;
};

}  // namespace isograd
