#pragma once

#include <string>
#include <vector>

#include "harness/spec/case.hpp"

// Which faults exist and where they apply, so that a wrong --inject is refused at planning. harness/faults plants them.

namespace isograd {

const Strings& fault_names();

/// Throws UsageError if `c.inject` could have no effect on this case.
void require_fault_applies(const Case& c);

/// This fault is in the machine, not in the engine: it is planted in the environment of every process of the case.
inline bool has_coarse_matmul(const Case& c) { return c.inject == "coarse-matmul"; }

}  // namespace isograd
