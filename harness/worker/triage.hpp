#pragma once

#include "harness/protocol/flight_record.hpp"
#include "harness/protocol/job.hpp"

namespace isograd {

/// Follows the orders of protocol/triage.hpp, until it is told to leave.
void serve_triage(const LaunchFolder& launch, int launched_as, FlightRecord& record);

}  // namespace isograd
