#pragma once

#include <memory>

#include "harness/judge/ledger.hpp"
#include "harness/judge/tolerance.hpp"

// All that the judge knows of what is right. There are two kinds: a model that isograd computes, in model/, and a
// script's own one-process runs, in script/. Each check_ function scores itself in the ledger. If it fails, it adds the
// finding and returns false.

namespace isograd::judge {

struct ClipRule {
  std::optional<double> norm;  ///< That each rank must report, if one is known.
  double tolerance;            ///< Relative.
};

struct UpdateError {
  double used = 0;
  std::set<int> ranks = {};  ///< That hold an element which is off.
  bool is_judged = true;
};

/// One device's work on one step. It starts from the subject's own parameters, so rounding never piles up over steps.
class StepReference {
 public:
  virtual ~StepReference() = default;

  virtual const Evidence& evidence() const = 0;
  /// The subject's parameters: a span of one before the step, in fp64, and the pieces after it.
  virtual at::Tensor parameter(const std::string& name, Range span) const = 0;
  virtual const trace::PieceReader& after() = 0;

  /// What must hold of the parameters before they are used.
  virtual bool check_parameters(Ledger& ledger) = 0;

  /// A step that a loss scaler has skipped gets only this check of its arithmetic.
  virtual bool is_skipped() const { return false; }
  virtual bool check_skip(Ledger& /*ledger*/) { return true; }

  /// With reruns, for the yardsticks, or the oracle alone.
  virtual Gradients gradients(bool with_reruns) = 0;
  virtual Gaps measure_gaps() { return measure(gradients(/*with_reruns=*/true), &evidence()); }
  virtual GradientTolerances::Rounding rounding() const = 0;
  /// Once the reruns have been made: whether they can serve, and whatever else comes before the gradients.
  virtual bool check_forward(const GradientTolerances& tolerances, Ledger& ledger) = 0;
  /// With the farthest of some further reruns as the yardstick, if there can be any.
  virtual std::optional<GradientTolerances> redrawn(const GradientTolerances& /*tolerances*/) { return std::nullopt; }
  virtual std::vector<Hypothesis> hypotheses() = 0;
  /// A better finding for gradients that differ. Code::NotComparable means that the difference need be no fault.
  virtual Finding refine(const Finding& general) const { return general; }
  /// What is still open once the gradients agree.
  virtual bool check_agreement(const GradientTolerances& /*tolerances*/, Ledger& /*ledger*/) { return true; }

  /// Empty if no clipping can be judged.
  virtual std::optional<ClipRule> clip_rule(const Gaps& gaps, Ledger& ledger) const = 0;
  /// The ranks whose gradients are wrong after clipping by `norm`, if the trace shows them, each with its own norm.
  virtual std::map<int, double> misclipped(double /*norm*/, double /*tolerance*/, Ledger& /*ledger*/) const {
    return {};
  }

  /// Once for each parameter. `norm` is that of the subject's gradients.
  virtual UpdateError update_error(const std::string& name, double norm) = 0;
  /// Ends the sentence "N parameters are not what ...", and gives the likely cause.
  virtual std::pair<std::string, std::string> explain_update(const Names& failing, double norm) = 0;

  /// What the ranks did beside their arithmetic.
  virtual bool check_ranks(Ledger& /*ledger*/) { return true; }
};

class Reference {
 public:
  virtual ~Reference() = default;

  /// Returns a ledger with the checks of the whole trace that come first.
  virtual Ledger begin() = 0;
  virtual int first_step() const { return 0; }
  /// From that one on.
  virtual int steps() const = 0;
  /// Null if the ledger has got a finding instead. Throws trace::Damaged.
  virtual std::unique_ptr<StepReference> open(int step, Ledger& ledger) = 0;
  /// The checks that span steps, and the measurements.
  virtual void end(Ledger& ledger) = 0;
};

}  // namespace isograd::judge
