#pragma once

#include "harness/trace/manifest.hpp"
#include "reports/result.hpp"

namespace isograd::judge::script {

/// Judges a script's parallel run against its one-process runs, which the trace holds too.
Verdict judge_script(const fs::path& folder, const trace::Header& header);

}  // namespace isograd::judge::script
