#pragma once

#include "harness/plan/cost.hpp"

namespace isograd {

/// What the models of a rank's memory and of its traffic both go by.
class CostModel {
 public:
  CostModel(const Workload& workload, const RankPlan& plan)
      : workload_(workload), plan_(plan), model_(workload.model) {}

 protected:
  int64_t working_copy(const Bucket& bucket) const {
    if (bucket.format == Format::Fp8) return bucket.size;
    return bucket.size * (bucket.format == Format::Working ? working_ : master_);
  }
  /// This rank's share of a width that tensor parallelism splits.
  int64_t own(int64_t width) const { return Range{0, width}.part(plan_.tp_index, plan_.tp.size()).size(); }
  int64_t key_value_width() const { return 2 * own(model_.dims.kv_heads * model_.dims.head_dim()); }

  const Workload& workload_;
  const RankPlan& plan_;
  Architecture model_;
  // The bytes of a value: of a master weight, of a working one, and between segments.
  int64_t master_ = master_bytes(workload_.precision);
  int64_t working_ = working_bytes(workload_.precision);
  int64_t stream_ = workload_.bf16_messages ? working_ : master_;
};

}  // namespace isograd
