#include "harness/launch/orphans.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "harness/protocol/job.hpp"
#include "harness/support/process.hpp"
#include "harness/telemetry/processes.hpp"

namespace isograd {
namespace {

std::set<pid_t> unowned_children() {
  std::set<pid_t> found;
  // Reading all of /proc is slow on a busy host, and most keepers have no child left.
  if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0) return found;
  // A process looks like a zombie while its other threads still end, and only then hands its children over.
  for (const ProcessState& state : descendants_of(getpid(), /*with_zombies=*/true)) {
    if (state.parent == getpid() && !Process::is_owned(state.pid)) found.insert(state.pid);
  }
  return found;
}

/// A shell that ends with `exec isograd` leaves it its children, such as a `tee` of its output.
const std::set<pid_t>& inherited() {
  static const std::set<pid_t> children = unowned_children();
  return children;
}

}  // namespace

void adopt_orphans() {
  inherited();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

void end_orphans(bool only_of_ranks) {
  for (bool found = true; std::exchange(found, false);) {
    for (const pid_t pid : unowned_children()) {
      if (inherited().contains(pid) || (only_of_ranks && !variables_of(pid).contains(rank_variable))) continue;
      if (kill(pid, SIGKILL) == 0 && waitpid(pid, nullptr, 0) == pid) found = true;
    }
  }
}

}  // namespace isograd
