#pragma once

#include "reports/model/result.hpp"

namespace isograd::judge {

/// Keeps each check's worst moment, and the findings in order.
class Ledger {
 public:
  /// `own` names the checks that only this kind of subject has.
  explicit Ledger(const Strings& own = {});
  /// With these checks alone.
  static Ledger of(const Strings& checks);

  /// Records the share of its tolerance that a comparison used, and returns whether it held. NaN does not.
  bool score(const std::string& check, double used, std::optional<int> step = {},
             std::optional<std::string> tensor = {});
  /// Always returns false, so that a check can end with it.
  bool reject(const std::string& check, Finding finding);
  /// The evidence can show neither a pass nor a fault. Returns false, like reject.
  bool abstain(Finding finding);
  /// The case cannot pass, but a later check may still show a fault. Returns true.
  bool withhold(const Finding& finding);
  /// The sketches of these gradients can show neither. Returns true, since the other checks can go on.
  bool doubt(const Strings& tensors, int step);
  /// For a check that is not run, the reason; for any other, a remark.
  void note(const std::string& check, const std::string& text) { find(check).note = text; }

  bool failed() const { return verdict.cause() != nullptr; }
  Verdict close();

  Verdict verdict;

 private:
  Check& find(const std::string& check);

  void close_doubt();

  bool abstained_ = false;
  std::optional<Finding> withheld_;
  Finding doubt_{.code = Code::SketchUndecided, .message = {}};
};

/// For a miss in a low precision that further baselines explain. Their wider tolerance must not give a pass there.
Finding within_luck(const std::string& what, double used, int step);

}  // namespace isograd::judge
