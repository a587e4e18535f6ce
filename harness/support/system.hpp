#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

namespace isograd {

/// From a clock that never jumps.
double seconds_now();
/// For work that is done now and then in a loop.
class Throttle {
 public:
  explicit Throttle(double seconds) : seconds_(seconds) {}
  /// True once in so many seconds, and not before the first have passed.
  bool is_due() {
    if (seconds_now() - last_ < seconds_) return false;
    last_ = seconds_now();
    return true;
  }

 private:
  double seconds_;
  double last_ = seconds_now();
};

/// Of all this process's threads.
double cpu_seconds_now();

/// As strftime writes it.
std::string time_now(const char* format, bool local);

std::string host_name();
/// The lib/ beside this program's bin/.
std::filesystem::path library_folder();
std::optional<std::string> environment_variable(const char* name);
std::map<std::string, std::string> all_variables();

/// The cores that this process may use: its affinity, or a container's CPU quota if that is less.
int usable_cores();

/// The memory that this process may use: the machine's, a cgroup's limit or ISOGRAD_MEMORY_BYTES, whichever is least.
int64_t usable_memory();

/// Stops malloc from returning small tensors' memory to the kernel, which would fault every page in again each step.
void keep_freed_memory();

}  // namespace isograd
