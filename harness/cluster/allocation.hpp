#pragma once

#include "harness/cluster/machine.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// Adds what only the launch shows: NCCL's transports, and GPUs that were allocated but got no rank. Smaller cases
/// cannot fill an allocation, so that is held only against those with the run's `widest` world size.
void review_launch(const Machine& machine, int widest, const Strings& transports, CaseResult& result);

}  // namespace isograd
