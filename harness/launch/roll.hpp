#pragma once

#include "harness/protocol/job.hpp"

// What isograd and its keepers tell each other before any rank starts.

namespace isograd {

/// The launch folder's setup.json.
struct LaunchSetup {
  int world_size = 0;
  bool pinned = false;  ///< Each rank gets cores of its own.
  /// The ranks may be on other hosts, which have neither this process's environment nor its view of their processes.
  bool remote = false;
  std::string folder;                               ///< To work in.
  std::map<std::string, std::string> variables;     ///< In place of the host's own.
  std::map<std::string, std::string> defaults;      ///< Where the host has none.
  std::map<std::string, std::string> for_one_host;  ///< The same, if all ranks turn out to be on one.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("world_size", self.world_size);
    field("pinned", self.pinned);
    field("remote", self.remote);
    field("folder", self.folder);
    field("variables", self.variables);
    field("defaults", self.defaults);
    field("for_one_host", self.for_one_host);
  }
};

/// Where a launcher put a rank. Each keeper of a remote launch writes its own, and isograd answers with all of them.
struct Seat {
  std::string host;
  std::string cores;        ///< Equal for ranks that may run on the same ones.
  double clock_offset = 0;  ///< The host's wall clock less its monotonic one.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("host", self.host);
    field("cores", self.cores);
    field("clock_offset", self.clock_offset);
  }
};

/// Starts the line in which a keeper says why it gives up: the mark, a finding's code, a colon and the message. A
/// keeper that cannot see the launch folder has only the launcher's output to say so.
constexpr std::string_view refusal_mark = "isograd keeper: ";

}  // namespace isograd
