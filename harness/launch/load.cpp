#include "harness/launch/load.hpp"

#include <unistd.h>

#include <array>
#include <fstream>
#include <sstream>

#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"
#include "harness/support/text.hpp"
#include "harness/telemetry/processes.hpp"

namespace isograd {
namespace {

/// Without niced work, which gives way, and interrupts, which the ranks' own traffic makes.
double busy_seconds(const std::vector<int>& cpus) {
  std::ifstream stat("/proc/stat");
  double ticks = 0;
  for (std::string line; std::getline(stat, line) && line.starts_with("cpu");) {
    std::istringstream fields(line);
    std::string name;
    std::array<double, 8> counts{};
    fields >> name;
    for (double& count : counts) fields >> count;
    const auto [user, nice, system, idle, waiting, interrupts, soft_interrupts, stolen] = counts;
    if (std::ranges::binary_search(cpus, parse_integer(name.substr(3)).value_or(-1))) ticks += user + system + stolen;
  }
  return ticks / static_cast<double>(sysconf(_SC_CLK_TCK));
}

}  // namespace

CoreMeter::CoreMeter(pid_t rank) : cpus_(allowed_cpus(0)), own_({getpid(), rank}), first_(totals()) {
  first_.cores = hash_text(cores_identity());
  first_.usable = usable_cores();
}

CoreUse CoreMeter::totals() const {
  CoreUse use{.at = seconds_now(), .busy_seconds = busy_seconds(cpus_)};
  for (const pid_t pid : own_) {
    const ProcessState state = process_state(pid, /*with_zombies=*/true).value_or(ProcessState{});
    use.own_seconds += state.cpu_seconds + state.reaped_seconds;
  }
  return use;
}

CoreUse CoreMeter::read(bool is_timed) {
  if (const double seconds = seconds_now() - first_.at; seconds > next_look_ && !is_timed) {
    next_look_ = seconds + std::max(1.0, seconds / 8);
    own_ = {getpid()};
    for (const ProcessState& state : descendants_of(getpid(), /*with_zombies=*/true)) own_.push_back(state.pid);
  }
  const CoreUse now = totals();
  return {first_.cores,
          static_cast<int32_t>(cpus_.size()),
          first_.usable,
          now.at,
          now.at - first_.at,
          now.busy_seconds - first_.busy_seconds,
          now.own_seconds - first_.own_seconds};
}

double share_taken(const std::vector<CoreUse>& ranks, int64_t threads, double own_cores) {
  const CoreUse longest = std::ranges::max(ranks, {}, &CoreUse::seconds);
  double others = longest.busy_seconds;
  // The keepers did not all look at one moment.
  for (const CoreUse& rank : ranks) others -= rank.own_seconds * (1 + (longest.at - rank.at) / rank.seconds);
  const double left = longest.count - (others / longest.seconds - own_cores);
  const auto wanted = static_cast<double>(std::min<int64_t>(std::ssize(ranks) * threads, longest.usable));
  // The kernel counts in ticks, and a launcher's start is work too, so a short launch proves less.
  constexpr double telling_seconds = 1.5;
  return std::clamp(1 - left / wanted, 0.0, 1.0) * std::min(1.0, longest.seconds / telling_seconds);
}

}  // namespace isograd
