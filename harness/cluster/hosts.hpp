#pragma once

#include <string>
#include <vector>

namespace isograd {

struct HostEntry {
  std::string address;
  int slots = 0;  ///< The ranks that it takes before the next host takes any; 0 if that was not said.

  bool operator==(const HostEntry&) const = default;
};

/// "a,b", "a:8,b:8", "node[01-04]:8", or the path of an Open MPI or MPICH host file. Throws UsageError.
std::vector<HostEntry> parse_hosts(const std::string& given);

/// How many of the ranks each host gets. Hosts are filled in order. If their slots are too few, or unknown, the rest
/// is spread evenly.
std::vector<int> spread_ranks(const std::vector<int>& slots, int world_size);

}  // namespace isograd
