#pragma once

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {

/// On a CPU, PyTorch's log_softmax drops the small terms of a long row, which can move fp32 gradients by hundreds of
/// yardsticks. That error repeats itself, so the oracle takes it on where the subject has it, and not the yardstick.
class SoftmaxChoice {
 public:
  SoftmaxChoice(const Subject& subject, const Workplace& workplace) : subject_(subject), workplace_(workplace) {}

  /// The step's own rerun, or one with that kernel's sums, which lives as long as this.
  const Rerun& rerun_for(const Step& step, Ledger& ledger);

 private:
  bool uses_library(const Step& step);

  const Subject& subject_;
  const Workplace& workplace_;
  std::unique_ptr<Rerun> library_;
  std::optional<bool> settled_;
};

}  // namespace isograd::judge::model
