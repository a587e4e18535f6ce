#pragma once

#include "harness/plan/case.hpp"

namespace isograd {

/// Writes all that another engine needs in order to train a case, as docs/trace.md describes it.
void export_inputs(const Case& c, const fs::path& folder);

}  // namespace isograd
