#pragma once

#include "harness/launch/launch.hpp"
#include "harness/support/error.hpp"

// What the ranks of a script say, or fail to say, when a run ends.

namespace isograd {

/// A finding that is the fault of neither run, whatever its usual severity, such as an overflow in one process alone.
class NoVerdict : public FindingError {
 public:
  using FindingError::FindingError;
};

/// In a script's terms. Ranks that the others finished without are no hang, but idle.
Finding explain_trouble(Finding finding, const Launch& ranks, int world_size, bool alone);

/// For a reason that the recorder has given: a finding, or too little room for the trace.
[[noreturn]] void stop_for(const Json& reason);

/// Adds what further ranks have said of a part of the job, and returns whether all have.
bool gather(const Launch& ranks, const std::string& part, std::vector<Json>& endings);

/// The steps from `at` on that all ranks made.
int common_steps(const std::vector<Json>& endings, int at, const std::string& who);

}  // namespace isograd
