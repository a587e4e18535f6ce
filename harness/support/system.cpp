#include "harness/support/system.hpp"

#include <malloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>

#include "harness/support/cgroup.hpp"

#include "harness/support/text.hpp"

namespace isograd {

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double cpu_seconds_now() {
  timespec time{};
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

std::string time_now(const char* format, bool local) {
  const std::time_t now = std::time(nullptr);
  std::array<char, 64> text{};
  return {text.data(),
          std::strftime(text.data(), text.size(), format, local ? std::localtime(&now) : std::gmtime(&now))};
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

fs::path library_folder() { return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib"; }

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

std::map<std::string, std::string> all_variables() {
  std::map<std::string, std::string> variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    variables.emplace(text.substr(0, text.find('=')), text.substr(text.find('=') + 1));
  }
  return variables;
}

int usable_cores() {
  cpu_set_t set{};
  int64_t cores = sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : sysconf(_SC_NPROCESSORS_ONLN);
  if (const std::optional<double> quota = cgroup_limits().cores) cores = std::min(cores, static_cast<int64_t>(*quota));
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t usable_memory() {
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  return std::min({installed, cgroup_limits().memory_bytes.value_or(installed),
                   parse_integer(environment_variable("ISOGRAD_MEMORY_BYTES").value_or("")).value_or(installed)});
}

void keep_freed_memory() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

}  // namespace isograd
