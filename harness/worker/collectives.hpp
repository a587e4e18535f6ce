#pragma once

#include "harness/comm/communicator.hpp"
#include "harness/protocol/job.hpp"
#include "harness/spec/case.hpp"

namespace isograd {

/// Times and checks each collective along each axis of the case's mesh, all groups of an axis at once. All ranks call
/// it, and get the same rows. `host` carries the bookkeeping. The build picks collectives.cpp or
/// collectives_absent.cpp.
CaseEnding benchmark_collectives(const Case& c, const CommunicatorPtr& world, Communicator& host, at::Device device);

}  // namespace isograd
