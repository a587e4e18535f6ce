#pragma once

#include "harness/protocol/job.hpp"

// What isograd and its keepers tell each other before any rank starts.

namespace isograd {

/// The launch folder's setup.json.
struct LaunchSetup {
  int world_size = 0;
  bool pinned = false;             ///< Each rank gets cores of its own.
  bool samples_all_steps = false;  ///< Devices are otherwise sampled in timed steps alone.
  /// The ranks may be on other hosts, which have neither this process's environment nor its view of their processes.
  bool remote = false;
  std::string folder;                               ///< To work in.
  std::map<std::string, std::string> variables;     ///< In place of the host's own.
  std::map<std::string, std::string> defaults;      ///< Where the host has none.
  std::map<std::string, std::string> for_one_host;  ///< The same, if all ranks turn out to be on one.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(world_size, pinned, samples_all_steps, remote, folder, variables, defaults, for_one_host);
  }
};

/// Where a launcher put a rank. Each keeper of a remote launch writes its own, and isograd answers with all of them.
struct RankLocation {
  std::string host;
  std::string cores;        ///< Equal for ranks that may run on the same ones.
  double clock_offset = 0;  ///< The host's wall clock less its monotonic one.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(host, cores, clock_offset); }
};

/// Starts the line in which a keeper says why it gives up: the mark, and then a finding as JSON. A
/// keeper that cannot see the launch folder has only the launcher's output to say so.
constexpr std::string_view refusal_mark = "isograd keeper: ";

}  // namespace isograd
