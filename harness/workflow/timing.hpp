#pragma once

#include "harness/bench/power_choice.hpp"
#include "harness/launch/power_limits.hpp"
#include "harness/workflow/placed_suite.hpp"
#include "harness/workflow/rounds.hpp"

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

/// Times a suite's cases in rounds until they are settled, and gives them `bench`'s figures.
class Timing {
 public:
  /// `limits` is null without a sweep.
  Timing(Driver& driver, const PlacedSuite& placed, const BenchOptions& options, PowerLimits* limits);

  /// Takes a case's result from the gate. One that has not passed is published at once.
  void add(size_t index, const CaseResult& judged);

  /// Once it has them all. If it is stopped, it publishes the figures that it has.
  void run();

 private:
  using Entry = TimedCase;
  using Entries = TimedCases;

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
  Rounds rounds_;
  std::map<Precision, std::optional<double>> peaks_;
};

}  // namespace isograd
