#pragma once

#include "harness/judge/budget.hpp"
#include "harness/judge/judge.hpp"
#include "harness/judge/reference/model/subject.hpp"
#include "reference/walk.hpp"

namespace isograd::judge::model {

using reference::Losses;
using reference::Parameters;

/// One device training on its own, from the same start as the subject.
struct FreeRun {
  std::vector<double> losses;                    ///< The oracle's.
  std::vector<double> token_gaps;                ///< The RMS gap between the baseline's and the oracle's token losses.
  double first_batch_at_end = 0;                 ///< The first batch's loss after the case's last step.
  std::vector<reference::Anchors> anchors = {};  ///< For each step.
};

/// Throws if there is too little disk.
JudgePlan fit_to_machine(const Subject& subject, const fs::path& scratch);

/// A case's model on one device, cut to fit this machine. It may be used from two threads at once.
class Rerun {
 public:
  Rerun(const Subject& subject, const Workplace& workplace, const JudgePlan& plan, bool library_softmax = false);

  /// One step for each of the anchors. Gaps are given for the first `gated`. With a `draw`, the baseline starts from
  /// parameters with other last bits, and so rounds otherwise.
  FreeRun free_run(const std::vector<reference::Anchors>& steps, int gated, int draw = 0) const;

  JudgePlan plan;
  reference::Model exact;     ///< In fp64.
  reference::Model oracle;    ///< The same, but for the roundings that it takes over from the subject.
  reference::Model baseline;  ///< In the subject's precision and on its kind of device; in fp32 for an fp64 subject.

 private:
  FreeRun train_freely(const std::vector<reference::Anchors>& steps, int gated, int draw) const;

  const Case& c_;
  bool lossy_curve_;  ///< The baseline trains with LibTorch's softmax.
};

/// Takes the walks back side by side. The first is the oracle's, and the others are reruns.
void walk_back(const std::vector<reference::Walk*>& walks, const Visit& visit);

/// In fp64, each element moved by up to this share of itself.
Parameters nudged(Parameters parameters, double unit, uint64_t seed);

}  // namespace isograd::judge::model
