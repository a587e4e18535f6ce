#pragma once

#include "harness/plan/cost.hpp"

namespace isograd {

/// What the models of a rank's memory and of its traffic both go by.
class CostModel {
 public:
  CostModel(const Workload& workload, const RankPlan& plan)
      : workload_(workload), plan_(plan), model_(workload.model) {}

 protected:
  const Workload& workload_;
  const RankPlan& plan_;
  Architecture model_;
  // The bytes of a value: of a master weight, of a working one, and between segments.
  int64_t master_ = master_bytes(workload_.precision);
  int64_t working_ = working_bytes(workload_.precision);
  int64_t stream_ = workload_.bf16_messages ? working_ : master_;
};

}  // namespace isograd
