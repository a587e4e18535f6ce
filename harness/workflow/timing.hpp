#pragma once

#include "harness/bench/power_choice.hpp"
#include "harness/bench/round.hpp"
#include "harness/launch/power_limits.hpp"
#include "harness/workflow/placed_suite.hpp"

namespace isograd {

struct BenchOptions {
  double seconds = 30;   ///< Of timed steps for each case, at most.
  double margin = 0.02;  ///< Half the interval over the median, at which a case is settled.
  bool limit = false;
  bool timeline = false;
  bool collectives = false;
  double peak_tflops = 0;  ///< 0 to measure it.
  std::string power_limits;
  PowerGoal power_goal;
  std::string given;  ///< These options as the user wrote them, for `reproduce` lines.
};

/// Times cases in rounds. Each round visits every case once, so that a machine's drift falls on all of them alike.
class Timing {
 public:
  struct Entry {
    Case c;
    Placement placement;
    CaseResult result;  ///< The gate's verdict, to which the figures are added.
    Manifests traced = {};
    double step_estimate = 0;  ///< 0 if there is none.
    std::vector<Round> rounds = {};
    bool is_limit = false;  ///< No case of the suite, but replicas that do not communicate, to set cases against.

    bool is_sound() const { return result.verdict.status == Status::Pass; }
  };

  /// `limits` is null without a sweep.
  Timing(Driver& driver, const PlacedSuite& placed, const BenchOptions& options, PowerLimits* limits);

  /// Takes a case's result from the gate. One that has not passed is published at once.
  void add(size_t index, const CaseResult& judged);

  /// Once it has them all. If it is stopped, it publishes the figures that it has.
  void run();

 private:
  using Entries = std::vector<Entry*>;
  using Take = std::function<void(Entry&, const Case&, const fs::path&, const CaseEnding&)>;

  /// One launch for each engine and world size. An entry that loses its job gets the error.
  void perform(const Entries& entries, Mode mode, const Take& take);
  Case procedure(const Entry& entry, Mode mode) const;
  int steps_of_a_round(const Entry& entry) const;
  void time_command(Entry& entry, const Script& script);
  void time_round(const Entries& entries);
  void time_until_settled(Entries entries);
  bool is_settled(const Entry& entry) const;
  void sweep(Entry& entry);
  void add_limits();
  void measure();
  void add_figures(Entry& entry);
  void add_timelines(const Entries& entries);
  void add_collectives(const Entries& entries);
  std::optional<double> peak_flops(const Entry& entry);
  void publish();

  Driver& driver_;
  const PlacedSuite& placed_;
  const BenchOptions& options_;
  PowerLimits* limits_;
  std::vector<Entry> entries_;
  bool has_counters_;
  int passes_ = 0;
  std::map<Precision, std::optional<double>> peaks_;
};

}  // namespace isograd
