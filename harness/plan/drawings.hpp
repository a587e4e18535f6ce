#pragma once

#include <string>

#include "harness/plan/rank_plan.hpp"

namespace isograd {

/// Stages down, data-parallel positions across, and each cell's tp ranks. A large mesh is shown by its corners.
std::string draw_rank_grid(const Layout& layout);

/// Each stage's tasks along an ideal clock on which all chunks cost the same.
std::string draw_schedule(const Schedule& schedule);

/// The layers of each chunk, as "2+2", or "3.5+2.5" if a cut is between a layer's two parts.
std::string draw_cut(const Workload& workload, const Layout& layout);

/// "[0,1,2,3]", or "[0,8,...,1016]" for a long list in even steps.
std::string rank_list(const std::vector<int>& ranks);

}  // namespace isograd
