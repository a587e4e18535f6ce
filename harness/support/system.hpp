#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace isograd {

/// From a clock that never jumps.
double seconds_now();
/// Of all this process's threads.
double cpu_seconds_now();

std::string host_name();
std::optional<std::string> environment_variable(const char* name);
std::map<std::string, std::string> all_variables();

/// The cores that this process may use: its affinity, or a container's CPU quota if that is less.
int usable_cores();

/// The memory that this process may use: the machine's, a cgroup's limit or ISOGRAD_MEMORY_BYTES, whichever is least.
int64_t usable_memory();

/// Stops malloc from returning small tensors' memory to the kernel, which would fault every page in again each step.
void keep_freed_memory();

}  // namespace isograd
