#pragma once

#include <set>

#include "harness/search/ingredients.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// Its cause, or else its first warning. Null if it has none.
const Finding* first_finding(const Verdict& verdict);

/// Looks for the smallest case with one finding. It starts nothing itself, so it is tested without ranks.
class Shrinker {
 public:
  struct Trials {
    /// Runs each case once, in launches that no other call has used.
    std::function<std::vector<CaseResult>(const std::vector<Case>&)> run;
    /// Gets a result of the latest run, whose case is now the smallest known.
    std::function<void(const CaseResult&)> keep;
    /// Says what is about to be tried.
    std::function<void(const std::string&)> say = [](const std::string&) {};
  };

  /// A failure must show within `repeats` launches.
  Shrinker(const Case& original, FindingCode finding, int repeats, Trials trials);

  /// Whether the first case gave the finding at all.
  bool run();

  const Case& smallest() const { return smallest_; }
  /// Also while it runs.
  ShrinkResult progress() const;
  /// The first case's last result without the finding.
  const CaseResult& instead() const { return instead_; }
  /// Cases that pass, each with less of the ingredient that it is named after.
  const std::vector<std::pair<std::string, Case>>& controls() const { return controls_; }

 private:
  struct Candidate {
    Case c;
    size_t part = 0;
    Edit edit = {};
    std::optional<CaseResult> latest = {};
    bool fails = false;
  };
  using Candidates = std::vector<Candidate>;

  bool reproduce();
  void drop_model();
  void drop_axes();
  void leap();
  /// Whether anything could be taken.
  bool take_parts();
  void combine(const Candidates& failing);
  /// Whether the runs contradict what the search has assumed.
  bool measure_rate();

  /// Empty if the edited draft is no case, or one that the search has left behind.
  std::optional<Case> edited(Draft& draft, const Edit& edit) const;
  Case as_tried(const Case& c, double patience = 1) const;
  /// Until one fails, or each has had its tries. Returns whether one does.
  bool attempt(Candidates& candidates, int tries, double patience = 1);
  void accept(const Candidate& candidate);
  void assume_rate(double rate);

  Case original_;
  Case smallest_;
  FindingCode finding_;
  int repeats_;
  Trials trials_;
  bool is_impatient_;
  std::set<std::string> visited_;
  ShrinkResult result_;
  CaseResult instead_;
  std::vector<std::pair<std::string, Case>> controls_;
};

}  // namespace isograd
