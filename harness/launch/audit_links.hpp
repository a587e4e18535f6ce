#pragma once

#include "harness/launch/postmortem.hpp"
#include "harness/protocol/audit.hpp"
#include "harness/support/process.hpp"

// What `isograd audit` hears from its judge, and from ranks that stand still.

namespace isograd {

class AuditJudge {
 public:
  AuditJudge(const fs::path& program, const AuditFolder& folder);

  /// Its latest result, if it has given one since the last call.
  std::optional<CaseResult> news();
  /// Has it judge all that is left.
  std::optional<CaseResult> finish();
  /// How it ended, if that was not as asked.
  std::optional<std::string> trouble();
  double cpu_seconds();

 private:
  Pipe requests_;
  Pipe answers_;
  Pipe errors_;
  Process process_;
  std::string received_;
  std::string last_words_;
  bool is_asked_to_end_ = false;
  double cpu_seconds_ = 0;
};

/// Only the ranks that stand still, or have failed, have a record.
RankStates still_ranks(const AuditFolder& folder, const CaseResult& result);
/// If none of the ranks that have been heard of gets anywhere.
std::optional<Finding> find_standstill(const RankStates& ranks, const CaseResult& result, double seconds);

}  // namespace isograd
