#pragma once

#include "harness/support/files.hpp"
#include "reports/result.hpp"

namespace isograd::judge {

/// Judges the trace in a folder from that evidence alone. It holds one step at a time, whatever the number of steps
/// and ranks. Throws if the trace has no readable header, or if the rerun cannot be done.
Verdict judge_trace(const fs::path& folder);

}  // namespace isograd::judge
