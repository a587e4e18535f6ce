#pragma once

#include "harness/bench/power_choice.hpp"
#include "harness/bench/round.hpp"
#include "harness/launch/job_launch.hpp"
#include "harness/launch/power_limits.hpp"
#include "reports/result.hpp"

namespace isograd {

struct BenchOptions {
  double seconds = 30;   ///< Of timed steps for each case, at most.
  double margin = 0.02;  ///< Half the interval over the median, at which a case is settled.
  bool limit = false;
  bool timeline = false;
  bool collectives = false;
  double peak_tflops = 0;  ///< 0 to measure it.
  std::vector<double> power_limits;
  PowerGoal power_goal;
};

/// Times cases in rounds. Each round visits every case once, so that a machine's drift falls on all of them alike.
class Bencher {
 public:
  struct Entry {
    Case c;
    Placement placement;
    CaseResult result;  ///< The gate's verdict, to which the figures are added.
    Manifests traced = {};
    double step_estimate = 0;  ///< 0 if there is none.
    std::vector<Round> rounds = {};
    bool silent = false;  ///< No case of the suite, but a limit to set cases against.

    bool is_sound() const { return result.verdict.status == Status::Pass; }
  };
  struct Listener {
    std::function<void(const std::string&)> on_stage;
    std::function<void(size_t, const CaseResult&)> on_result;
  };

  /// `limits` is null without a sweep.
  Bencher(const Programs& programs, const Machine& machine, BenchOptions options, fs::path out, PowerLimits* limits,
          Listener listener);

  /// Throws if a signal comes, after it has given the results that it has by then.
  void run(std::vector<Entry> entries);

 private:
  using Entries = std::vector<Entry*>;
  using Take = std::function<void(Entry&, const Case&, const fs::path&, const CaseEnding&)>;

  /// One launch for each engine and world size. An entry that loses its job gets the error.
  void perform(const Entries& entries, Duty duty, const Take& take);
  Case procedure(const Entry& entry, Duty duty) const;
  void time_round(const Entries& entries);
  void time_until_settled(Entries entries);
  bool is_settled(const Entry& entry) const;
  void sweep(Entry& entry);
  void add_limits(std::vector<Entry>& entries) const;
  void measure(std::vector<Entry>& entries);
  void add_figures(Entry& entry, const std::vector<Entry>& all);
  void add_timelines(const Entries& entries);
  void add_collectives(const Entries& entries);
  std::optional<double> peak_flops(const Entry& entry);

  const Programs& programs_;
  const Machine& machine_;
  BenchOptions options_;
  fs::path out_;
  PowerLimits* limits_;
  Listener listener_;
  ScratchFolder scratch_;
  bool has_counters_;
  int launches_ = 0;
  std::map<Precision, std::optional<double>> peaks_;
};

}  // namespace isograd
