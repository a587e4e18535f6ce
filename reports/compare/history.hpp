#pragma once

#include "reports/compare/level.hpp"

// What the user's paths hold: the run to judge, the nights before it, and their level.

namespace isograd {

struct HistoryRequest {
  Strings paths;
  size_t nights = 0;        ///< Only so many before the judged run; 0 for all.
  std::string run_id = {};  ///< That the judged run must have.
  fs::path out = {};        ///< Where the comparison goes, which is often the judged run's folder.
  bool may_be_new = false;  ///< The first path need not hold anything yet.
};

struct History {
  /// Throws UsageError, also for a file that may be a night and cannot be read.
  static History read(const HistoryRequest& request);

  /// The record, and then the nights.
  Level level(double threshold) const;
  /// Writes the record. Throws std::system_error.
  void save(Level level, double threshold) const;
  /// Adds the judged run to the folder, without its details, and removes the oldest that were added so.
  void keep(size_t most) const;

  std::vector<Night> nights;  ///< Oldest first, and each run once.
  Night judged;
  Level record;
  std::optional<fs::path> folder;        ///< Where the record belongs. Runs that are named one by one have none.
  std::optional<std::string> wrong_run;  ///< Why the judged run is not the one that was meant.
  std::vector<bool> is_aside;            ///< For each night: it is another configuration than the baseline's.
  bool has_judged = false;               ///< The folder holds the judged run too.
};

/// Where runs have other layouts, engines or sizes than the judged one, sets their cases beside its own.
void pair_configurations(History& history);

}  // namespace isograd
