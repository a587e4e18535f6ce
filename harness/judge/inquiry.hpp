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
  std::string nudge_as;               ///< The precision that sets the size of the nudges.
  std::optional<int> last_step = {};  ///< If fewer than all will do. The first is always made.
  Strings as_split = {};              ///< Differences of the parallel run's that they imitate, by their findings.
  std::string without = {};  ///< "dropout" or "compression": the parallel run is made again first, with that off.
};

/// What the runs of a script have shown so far.
struct Seen {
  bool has_masks = false;                       ///< The model drew random numbers in the parallel run.
  std::optional<std::string> compression = {};  ///< Its communication hook.
  bool is_grown = false;                        ///< One process had a larger batch than the script would have made.
  bool is_joined = false;                       ///< It took several ranks' data in one pass.
};

/// Asks for a script's reruns, and for more as long as they can improve the verdict.
class Inquiry {
 public:
  explicit Inquiry(std::string precision, Strings accepted = {});

  /// Empty once the verdict is final.
  const std::optional<Reruns>& wanted() const { return wanted_; }
  /// The verdict on the trace, now that it has those runs too.
  void take(Verdict verdict, const Seen& seen = {});
  /// Those runs could not be made. Returns whether there is a verdict without them.
  bool do_without(const std::string& why);

  Verdict verdict() const;

 private:
  enum class Stage { First, SmallerNudges, Diagnosis };

  void start(const std::string& purpose);
  bool can_nudge_less() const { return nudge_as_ != "fp32" && nudge_as_ != "fp64"; }
  bool may_be_coupled(const Seen& seen) const { return seen.is_joined && as_split_.empty(); }
  bool start_without(const Seen& seen);
  void diagnose(const Seen& seen);

  Stage stage_ = Stage::First;
  Strings without_;
  bool has_verdict_ = false;
  Strings accepted_;
  Strings as_split_;
  std::vector<Verdict> meant_;  ///< Each with a difference that is often meant, and that later runs imitate.
  std::optional<Reruns> wanted_;
  std::string nudge_as_;
  Verdict verdict_;
};

}  // namespace isograd::judge
