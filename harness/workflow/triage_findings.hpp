#pragma once

#include "harness/search/link_search.hpp"
#include "harness/search/vote.hpp"
#include "harness/workflow/fleet.hpp"

namespace isograd {

/// What a triage has seen so far.
struct TriageEvidence {
  Devices devices;
  std::map<int, Fleet::Answer> dead;  ///< Devices.
  std::vector<int> revived;
  std::map<int, Verdict> oracle;  ///< On some ranks' traces.
  Vote vote;
  bool has_voted = false;
  // Against the slowdown at which a device is slow.
  std::vector<Lag> by_clock;
  std::vector<Lag> by_cpu_time;
  double clock_slowdown = 0;
  std::string why_no_clock;
  std::map<Pair, Fleet::Answer> dead_pairs;
};

/// Even a neighbour on the same core does not double a rank's CPU time.
constexpr double cpu_time_slowdown = 2.5;

/// The ranks that are slow by either measure.
std::vector<Lag> slow_devices(const TriageEvidence& evidence);

/// Puts it into words: the verdict, and the result's `triage`.
void conclude_triage(const Cluster& cluster, const TriageEvidence& evidence, const LinkSearch& links,
                     CaseResult& result);

}  // namespace isograd
