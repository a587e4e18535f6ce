#pragma once

#include "harness/bench/round.hpp"
#include "harness/workflow/driver.hpp"

namespace isograd {

/// Fewer rounds give an interval too wide to mean much.
constexpr size_t fewest_rounds = 3;
constexpr size_t most_rounds = 10;

struct TimedCase {
  Case c;
  Placement placement;
  CaseResult result;  ///< The gate's verdict, to which the figures are added.
  Manifests traced = {};
  double step_estimate = 0;  ///< 0 if there is none.
  std::vector<Round> rounds = {};
  bool is_limit = false;  ///< No case of the suite, but replicas that do not communicate, to set cases against.

  bool is_sound() const { return result.verdict.status == Status::Pass; }
};

using TimedCases = std::vector<TimedCase*>;

/// The verdict with the figures of these rounds.
Verdict figures_of(const TimedCase& entry, const std::vector<Round>& rounds, Verdict verdict);
void lose(TimedCase& entry, Finding finding);

/// Each round visits every case once, so that a machine's drift falls on all of them alike.
class Rounds {
 public:
  using Take = std::function<void(TimedCase&, const Case&, const fs::path&, const CaseEnding&)>;

  /// `seconds` are those of a case's timed steps in the most rounds.
  Rounds(Driver& driver, double seconds);

  void set_seconds(double seconds) { seconds_ = seconds; }
  /// One launch for each engine and world size. An entry that loses its job gets the error.
  void perform(const TimedCases& entries, Mode mode, const Take& take);
  /// Adds a round to each.
  void time(const TimedCases& entries);
  int steps_of_a_round(const TimedCase& entry) const;

 private:
  Case procedure(const TimedCase& entry, Mode mode) const;
  void time_command(TimedCase& entry, const Script& script);

  Driver& driver_;
  double seconds_;
  bool has_counters_;
  int passes_ = 0;
};

}  // namespace isograd
