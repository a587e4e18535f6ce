#include "harness/telemetry/processes.hpp"

#include <sched.h>
#include <unistd.h>

#include <fstream>
#include <map>

#include "harness/support/files.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"
#include "harness/support/text.hpp"
#include "harness/telemetry/launchers.hpp"

namespace isograd {

std::optional<ProcessState> process_state(pid_t pid, bool with_zombies) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line);
  // The program's name, in brackets, may hold spaces.
  const size_t name_end = line.rfind(") ");
  if (name_end == std::string::npos) return std::nullopt;
  const size_t name_begin = line.find('(') + 1;
  const Strings fields = split(line.substr(name_end + 2), ' ');
  if (fields.size() < 22 || (fields[0] == "Z" && !with_zombies)) return std::nullopt;
  const auto number = [&](size_t index) { return static_cast<double>(parse_integer(fields[index]).value_or(0)); };
  return ProcessState{pid,
                      static_cast<pid_t>(number(1)),
                      line.substr(name_begin, name_end - name_begin),
                      lower(fields[0]) == "t",
                      (number(11) + number(12)) / static_cast<double>(sysconf(_SC_CLK_TCK)),
                      number(21) * static_cast<double>(sysconf(_SC_PAGE_SIZE)),
                      (number(13) + number(14)) / static_cast<double>(sysconf(_SC_CLK_TCK))};
}

std::vector<ProcessState> descendants_of(pid_t ancestor, bool with_zombies) {
  std::multimap<pid_t, ProcessState> children;
  std::error_code error;
  for (fs::directory_iterator entry("/proc", error), end; entry != end && !error; entry.increment(error)) {
    const std::optional<int64_t> pid = parse_integer(entry->path().filename().string());
    if (const auto state = pid ? process_state(static_cast<pid_t>(*pid), with_zombies) : std::nullopt)
      children.emplace(state->parent, *state);
  }
  std::vector<ProcessState> found;
  for (size_t next = 0; next <= found.size(); ++next) {
    const auto [begin, end] = children.equal_range(next == 0 ? ancestor : found[next - 1].pid);
    for (auto child = begin; child != end; ++child) found.push_back(child->second);
  }
  return found;
}

std::map<std::string, std::string> variables_of(pid_t pid) {
  std::map<std::string, std::string> variables;
  std::ifstream file(fmt::format("/proc/{}/environ", pid));
  for (std::string entry; std::getline(file, entry, '\0');)
    variables[entry.substr(0, entry.find('='))] = entry.substr(entry.find('=') + 1);
  return variables;
}

std::optional<int> launched_rank(pid_t pid) {
  const std::optional<Launched> launched = launched_as(variables_of(pid), /*torchrun_first=*/true);
  return launched ? std::optional(launched->rank) : std::nullopt;
}

std::vector<int> allowed_cpus(pid_t pid) {
  cpu_set_t set;
  std::vector<int> cpus;
  if (sched_getaffinity(pid, sizeof set, &set) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

std::string cores_identity() {
  std::string machine = host_name();
  std::ifstream("/proc/sys/kernel/random/boot_id") >> machine;
  return hash_name(hash_text(machine + join(allowed_cpus(0))));
}

}  // namespace isograd
