#pragma once

#include "harness/cluster/machine.hpp"
#include "harness/support/process.hpp"

namespace isograd {

/// The hidden command of the process that changes the limits.
constexpr const char* limit_holder_command = "hold-power-limits";
/// Sets each limit that it reads on these GPUs, and puts the original ones back when its input ends.
int hold_power_limits(const Strings& uuids);

/// Some GPUs' power limits, for as long as this lives. A process of its own changes them, and outlives isograd just
/// long enough to put them back, even if isograd is killed.
class PowerLimits {
 public:
  /// `asked` is a list of watts, or "auto". Throws at once if the limits may not be changed to those.
  PowerLimits(const Machine& machine, const Strings& uuids, const std::string& asked);
  PowerLimits(const PowerLimits&) = delete;
  PowerLimits& operator=(const PowerLimits&) = delete;
  ~PowerLimits();

  const std::vector<double>& to_try() const { return to_try_; }
  /// What all the GPUs allow.
  double most_watts() const { return most_watts_; }
  /// Empty for the original limits.
  void set(std::optional<double> watts);

 private:
  Json answer();

  Pipe requests_;
  Pipe answers_;
  Process holder_;
  std::vector<double> to_try_;
  double most_watts_ = 0;
};

}  // namespace isograd
