#pragma once

#include "harness/plan/cost_step.hpp"
#include "harness/spec/case.hpp"

namespace isograd {

struct LayoutQuery {
  const Workload& workload;
  int world = 1;
  int64_t memory_bytes = INT64_MAX;  ///< For a rank's tensors.
  Strings fixed = {};                ///< Items of a layout string that each must have.
};

struct RankedLayout {
  Layout layout;
  PredictedStep predicted;
};

struct LayoutList {
  std::vector<RankedLayout> fitting;       ///< The quickest first.
  int64_t least_memory_bytes = INT64_MAX;  ///< Of any layout, whether it fits or not.
};

/// Every mesh of that size, with each stage of ZeRO, schedule and so on. A layout has accumulation or recomputation
/// only if it needs them to fit. Of a great many meshes, only the most promising get those variants.
LayoutList list_layouts(const LayoutQuery& query, const Calibration& calibration);

/// The order in which to time them. The model errs most between meshes, so one mesh's variants must not fill the field.
std::vector<RankedLayout> in_order_of_trial(std::vector<RankedLayout> ranked);

}  // namespace isograd
