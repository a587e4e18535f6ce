#include "harness/plan/axes.hpp"

#include "harness/plan/layout.hpp"

namespace isograd {

std::span<const AxisSpec> axis_table() {
  static const std::vector<AxisSpec> table = {
      {Axis::Pp, "pp", {"pp"}, "pp", &Layout::pp, Splits::Layers},
      {Axis::Replicate, "dp_replicate", {"ddp"}, "dp", &Layout::replicate, Splits::Rows},
      {Axis::Shard, "dp_shard", {"fsdp", "hsdp", "zero", "wrap"}, "dp", &Layout::shard, Splits::Rows, true},
      {Axis::Cp, "cp", {"cp", "attention"}, "cp", &Layout::cp, Splits::Positions, true},
      {Axis::Tp, "tp", {"tp", "sp"}, "tp", &Layout::tp, Splits::Features},
  };
  return table;
}

}  // namespace isograd
