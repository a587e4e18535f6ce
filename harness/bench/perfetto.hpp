#pragma once

#include "harness/protocol/job.hpp"

namespace isograd {

/// All ranks' slices in the JSON that Perfetto opens: a process for each rank, and a thread for each lane.
Json perfetto_timeline(const std::vector<std::vector<Slice>>& ranks);

}  // namespace isograd
