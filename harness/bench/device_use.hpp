#pragma once

#include "harness/bench/round.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// Gives the verdict's ranks their GPUs' readings during the timed steps, and its metrics the energy of a step.
void add_device_use(const std::vector<Round>& rounds, Verdict& verdict);

}  // namespace isograd
