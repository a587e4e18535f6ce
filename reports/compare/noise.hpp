#pragma once

#include <span>

#include "reports/compare/comparison.hpp"

// The statistics of one figure over the nights. docs/compare.md gives the reasons.

namespace isograd {

/// One run's figure, as a logarithm.
struct Reading {
  double value = 0;
  double measured = 0;       ///< The variance that the run's own repeats show.
  double assumed = 0;        ///< The variance between runs, until nights show it.
  int64_t time = 0;          ///< When the run started.
  bool is_recorded = false;  ///< It comes from the level's record, and not from a report.
};
/// Oldest first.
using Readings = std::span<const Reading>;

/// What is known of the noise of a case's time, and of figures that are proportional to it.
Reading timing_noise(const StepSeconds& step, bool oversubscribed);
Reading bandwidth_noise(int64_t bytes);
/// Of the mean over cases, whose own noise averages out while the machine's drift does not.
Reading mean_reading(Readings cases);

struct Standard {
  double threshold;
  size_t comparisons;  ///< That are made together, and share one chance of a false alarm.
  bool more_is_better;
  /// A loss up to this, as a logarithm, may be one launch's accident. It counts only if the night before had it too.
  double hiccup = 0;
};

/// The most that one launch was seen to lose with nothing wrong is 0.45.
constexpr double launch_hiccup = 0.55;

/// A level rests on so many nights.
constexpr size_t level_nights = 7;

/// What some nights say of a figure: its noise, and the level that it should keep.
class Baseline {
 public:
  /// `nights` is not empty, and outlives this. `assumed` is as in Reading.
  Baseline(Readings nights, double assumed, const Standard& standard);

  double level() const { return level_; }
  /// The nights that the level was taken from.
  Readings anchor() const { return anchor_; }
  /// Whether a night is plainly worse than the level.
  bool is_bad(const Reading& night) const;

  Change judge(const Reading& last) const;
  /// When the stretch of bad nights began that ends with `last`.
  int64_t first_bad(Readings nights, const Reading& last, const Change& change) const;
  /// Where the nights move to another value and stay there.
  std::vector<Track::Step> steps() const;

 private:
  void estimate_noise(double assumed);
  void rest_on(Readings nights);
  double gain(double shift) const { return standard_.more_is_better ? shift : -shift; }
  bool is_past_threshold(double shift) const;
  /// Of the difference between the medians of so many nights.
  double error(size_t some, size_t others) const;
  /// Past the threshold, and beyond noise.
  bool counts(double shift, double error) const;
  Change change_of(double shift, double error) const;

  Readings nights_;
  Standard standard_;
  double variance_ = 0;
  double usual_measured_ = 0;
  int degrees_ = 0;
  Readings anchor_;
  double level_ = 0;
  size_t support_ = 0;  ///< The nights of the anchor that count.
};

double median_of(Readings nights);

}  // namespace isograd
