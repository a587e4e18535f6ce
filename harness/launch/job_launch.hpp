#pragma once

#include <functional>

#include "harness/launch/launch.hpp"

namespace isograd {

/// One launch of an engine's ranks, which works through cases of one engine and world size.
class JobLaunch {
 public:
  struct Item {
    const Case* c;
    JobCase job;
  };
  /// `pinned` gives each CPU rank cores of its own, if there are enough.
  JobLaunch(const Programs& programs, const Machine& machine, const Placement& placement, std::vector<Item> items,
            const fs::path& scratch, bool pinned);

  struct Listener {
    /// The item's index and its ending. A timed pass has its telemetry by then.
    std::function<void(size_t, const CaseEnding&)> on_done;
    /// Between looks. False gives the launch up.
    std::function<bool()> goes_on;
  };
  /// Returns what lost the job, if anything did. The first item that is not done is then the one that it was on.
  std::optional<Finding> follow(const Listener& listener, double poll_seconds);

  Launch& ranks() { return ranks_; }

 private:
  std::vector<Item> items_;
  Launch ranks_;
};

}  // namespace isograd
