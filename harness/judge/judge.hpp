#pragma once

#include <functional>

#include "harness/support/files.hpp"
#include "reports/model/result.hpp"

namespace isograd::judge {

struct Workplace {
  fs::path scratch;  ///< A folder to spill to.
  /// Told often, and from any thread, what the judge is doing.
  std::function<void(const std::string&)> progress;
};

/// Judges the trace in a folder from that evidence alone. It holds one layer of one step at a time, whatever the size
/// of the model and the number of ranks. Throws if the trace has no readable header, or if the rerun cannot be done.
Verdict judge_trace(const fs::path& folder, const Workplace& workplace);

}  // namespace isograd::judge
