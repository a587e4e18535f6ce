#pragma once

#include "reports/model/result.hpp"

namespace isograd {

/// Sets each measured case against the one with the fewest ranks that trains the same way with the same engine: on
/// the same batch (strong scaling), or on the same batch for each rank (weak scaling).
void add_scaling(const std::vector<CaseResult*>& results);

}  // namespace isograd
