#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isograd {

struct ProcessState {
  pid_t pid = 0;
  pid_t parent = 0;
  std::string name;
  bool stopped = false;
  double cpu_seconds = 0;
  double memory_bytes = 0;    ///< Resident.
  double reaped_seconds = 0;  ///< The CPU time of its children that have ended.
};

/// Empty if there is no such process, or it has ended and zombies are not wanted.
std::optional<ProcessState> process_state(pid_t pid, bool with_zombies = false);
/// Each parent comes before its children.
std::vector<ProcessState> descendants_of(pid_t ancestor, bool with_zombies = false);
/// The environment that a process started with.
std::map<std::string, std::string> variables_of(pid_t pid);

/// The rank that the innermost launcher gave a process, if any did.
std::optional<int> launched_rank(pid_t pid);
/// The CPUs that a process may run on; of this one for 0.
std::vector<int> allowed_cpus(pid_t pid);

/// Equal for processes that may run on the same cores of the same machine, whatever its name is to them.
std::string cores_identity();

}  // namespace isograd
