#pragma once

#include "harness/judge/reference/reference.hpp"

namespace isograd::judge::script {

/// For a script's parallel run: its one-process runs, which the trace holds too.
std::unique_ptr<Reference> make_reference(const fs::path& folder, const trace::Header& header);

}  // namespace isograd::judge::script
