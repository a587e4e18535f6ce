#pragma once

#include <set>

#include "harness/judge/ledger.hpp"

namespace isograd::judge::audit {

/// The ledger of a job that goes on after a finding. Of each kind of finding it keeps the first.
class Book {
 public:
  explicit Book(Strings accepted);

  /// Whether the share is within the tolerance. If not, call `report`.
  bool score(const std::string& check, double used, int step, const std::string& tensor = "");
  /// Returns whether the checks that build on this one may go on.
  bool report(const std::string& check, Finding finding);
  /// For what a sound job may do now and then: whether it has now been seen at two checked steps in a row.
  bool persists(const std::string& what, bool is_seen);
  /// The reason, if the check never runs.
  void explain(const std::string& check, const std::string& why);
  void remark(const std::string& check, const std::string& text) { remarks_[check] = text; }
  /// Of the audit itself.
  void add(Finding finding);

  /// As a failure.
  bool has(Code code) const;
  bool has_checked_numbers() const;
  Verdict verdict() const;
  /// The worst share of each check since the last call.
  std::map<std::string, double> take_shares() { return std::exchange(shares_, {}); }

  std::string context;  ///< Starts each message, such as "after restart 1, ".

 private:
  Strings accepted_;
  Ledger ledger_;
  std::vector<Finding> own_;
  std::map<std::string, double> shares_;
  std::map<std::string, std::string> reasons_;
  std::map<std::string, std::string> remarks_;
  std::set<std::string> seen_;
};

}  // namespace isograd::judge::audit
