#pragma once

#include <sys/types.h>

#include "harness/protocol/flight_record.hpp"

// How much of the ranks' cores other work takes.

namespace isograd {

/// In a keeper.
class CoreMeter {
 public:
  explicit CoreMeter(pid_t rank);
  /// Looking for the rank's children takes milliseconds, which it must not lose while it `is_timed`.
  CoreUse read(bool is_timed);

 private:
  CoreUse totals() const;

  std::vector<int> cpus_;
  std::vector<pid_t> own_;
  CoreUse first_;
  double next_look_ = 1;
};

/// Of what ranks on the same cores could use. Other work on cores that they have no use for takes nothing. `own_cores`
/// were busy with isograd and its judge.
double share_taken(const std::vector<CoreUse>& ranks, int64_t threads, double own_cores);

}  // namespace isograd
