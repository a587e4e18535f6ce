#pragma once

#include "harness/spec/case.hpp"
#include "reports/model/result.hpp"

// The evidence that the judge asks for. A workflow only fetches it.

namespace isograd::judge {

/// For a case whose sketches could not decide: the same, with those gradients whole.
std::optional<Case> second_run(const Case& c, const Verdict& verdict, bool is_first);

/// One-process runs of a script, from the parallel run's parameters.
struct Reruns {
  std::string purpose;
  Strings names;
  std::string nudge_as;           ///< The precision that sets the size of the nudges.
  std::optional<int> steps = {};  ///< If fewer than all will do.
  Strings as_split = {};          ///< Differences of the parallel run's that they imitate, by their findings.
  bool without_dropout = false;   ///< The parallel run is made again first.
};

/// Asks for a script's reruns, and for more as long as they can improve the verdict.
class Inquiry {
 public:
  /// `has_masks` says that the model drew random numbers in the parallel run.
  explicit Inquiry(std::string precision, bool has_masks = false, Strings accepted = {});

  /// Empty once the verdict is final.
  const std::optional<Reruns>& wanted() const { return wanted_; }
  /// The verdict on the trace, now that it has those runs too.
  /// `is_grown` says that one process had a larger batch than the script would have made.
  void take(Verdict verdict, bool is_grown = false);
  /// Those runs could not be made. Returns whether there is a verdict without them.
  bool do_without(const std::string& why);

  Verdict verdict() const;

 private:
  enum class Stage { First, SmallerNudges, Diagnosis };

  void start(const std::string& purpose);

  Stage stage_ = Stage::First;
  bool has_masks_;
  bool has_verdict_ = false;
  Strings accepted_;
  Strings as_split_;
  std::vector<Verdict> meant_;  ///< Each with a difference that is often meant, and that later runs imitate.
  std::optional<Reruns> wanted_;
  std::string nudge_as_;
  Verdict verdict_;
};

}  // namespace isograd::judge
