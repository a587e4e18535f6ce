#pragma once

#include "harness/protocol/rendezvous.hpp"

// Which of this process's environment variables go where.

namespace isograd {

/// Those that can change results or speed, for the report.
std::map<std::string, std::string> relevant_variables();

/// From OMP_NUM_THREADS, whose first number is that of the outermost level.
int64_t threads_of_a_rank();

/// Lets ranks on other hosts have this process's variables, but for credentials and what is about one host or job.
void carry_variables(LaunchSetup& setup);

}  // namespace isograd
