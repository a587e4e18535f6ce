#pragma once

#include "harness/judge/audit/book.hpp"
#include "harness/judge/audit/copies.hpp"

namespace isograd::judge::audit {

/// Figures over the whole job, in a bounded number of stretches of steps.
class Timeline {
 public:
  void add(int step, const Pulse& pulse);
  void add(int step, const std::map<std::string, double>& shares);
  std::vector<AuditPoint> points() const;
  std::optional<StepSeconds> step_seconds() const;

 private:
  struct Stretch {
    double seconds = 0;  ///< Step times, each weighted by its steps.
    double steps = 0;
    double memory = 0;
    std::map<std::string, double> shares;

    void include(const Stretch& other);
  };
  void include(int step, const Stretch& stretch);

  int width_ = 1;
  std::vector<Stretch> stretches_;
};

/// The time and memory of one launch's ranks.
class Costs {
 public:
  void add(int rank, const Pulse& pulse);
  void describe(const Sender& sender, const StepRecord& record);
  /// Slow ranks, waits for data, memory that grows, and GPUs with no rank or several.
  void check(const Layout& layout, bool has_all, Book& book) const;
  void add_figures(Verdict& verdict, AuditResult& audit) const;

 private:
  struct Rank {
    RankResult result;
    int gpus = 0;
    Pulse total;
    Pulse recent;  ///< Older pulses weigh less.
    double recent_steps = 0;
    /// The least memory in each stretch of `width` steps.
    std::vector<double> floors;
    int width = 16;
  };
  void check_waits(const Layout& layout, Book& book) const;
  void check_gpus(Book& book) const;

  std::map<int, Rank> ranks_;
};

}  // namespace isograd::judge::audit
