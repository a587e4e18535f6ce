#pragma once

#include "harness/launch/audit_links.hpp"
#include "harness/launch/users_job.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/gpu_means.hpp"
#include "harness/workflow/workflows.hpp"

namespace isograd {

/// Follows a job to its end, and keeps its report fresh. Whatever goes wrong here, the job goes on.
class AuditRun {
 public:
  /// It starts the job. `described` has its names, and the findings of a run that it continues.
  AuditRun(Driver& driver, const AuditArguments& arguments, const AuditFolder& folder, CaseResult described);

  /// Returns the job's own status, or 0 if isograd has ended it.
  int run();

 private:
  bool attempt(const std::function<void()>& work);
  void take(std::optional<CaseResult> news);
  void look();
  /// What keeps a job with no mistake from a pass.
  std::vector<Finding> troubles();
  void conclude();
  /// Returns whether there was anything new to say.
  bool announce();
  void publish();

  Driver& driver_;
  const AuditArguments& arguments_;
  AuditFolder folder_;
  CaseResult result_;
  std::vector<Finding> earlier_;
  CaseResult judged_;  ///< The judge's latest word.
  AuditResult audit_;  ///< And its part of that.
  std::optional<Finding> hang_;
  std::optional<int> status_;
  std::set<std::string> said_;
  bool is_stopped_ = false;
  double started_ = seconds_now();
  double moved_at_ = started_;
  GpuMeans gpus_;
  AuditJudge judge_;
  UsersJob job_;
};

}  // namespace isograd
