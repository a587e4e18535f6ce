#pragma once

#include "harness/protocol/job.hpp"

namespace isograd {

/// The hidden command under which the launcher starts isograd once for each rank.
constexpr const char* keeper_command = "keep-rank";

/// Runs one rank's program with its output in a file of its own, and records how it ends, which a rank that is
/// killed cannot do itself. Returns the exit status for the launcher.
int keep_rank(const LaunchFolder& launch, const Strings& program);

}  // namespace isograd
