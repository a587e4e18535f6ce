#pragma once

#include "harness/support/files.hpp"

namespace isograd {

/// The end of a process's log, for a finding: its last lines that are no stack frames, which have the error, and then
/// the innermost of the frames among them. Empty if there is no such file.
std::string last_output(const fs::path& log);

}  // namespace isograd
