#pragma once

#include "harness/support/fields.hpp"

namespace isograd {

/// A stretch of steps, from `step` to the next point's.
struct AuditPoint {
  int step = 0;
  std::optional<double> step_seconds = {};
  std::optional<double> memory_bytes = {};            ///< Of the fullest rank, between steps.
  std::map<std::string, double> tolerance_used = {};  ///< Each check's worst, if it ran.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(step, step_seconds, memory_bytes, tolerance_used); }
};

/// What only `isograd audit` gives.
struct AuditResult {
  int steps = 0;
  int checked_steps = 0;
  int launches = 0;
  bool has_checked = false;             ///< The numbers of any step.
  bool is_partial = false;              ///< Some ranks wrote their records elsewhere.
  std::optional<int> job_status;        ///< As a shell gives it. Empty while the job runs.
  std::optional<double> overhead;       ///< The hooks' share of the time, on the rank where it is largest.
  std::optional<double> judge_seconds;  ///< The CPU time of the judge and of isograd.
  std::optional<double> reduction_factor;
  std::vector<std::optional<double>> data_wait_shares;  ///< For each of the case's ranks.
  std::vector<AuditPoint> timeline;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(steps, checked_steps, launches, has_checked, is_partial, job_status, overhead, judge_seconds,
                   reduction_factor, data_wait_shares, timeline);
  }
};

}  // namespace isograd
