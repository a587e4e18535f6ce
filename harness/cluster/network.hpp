#pragma once

#include <map>
#include <string>
#include <vector>

// Open MPI's TCP transport uses every interface. If each host has a docker0 with one and the same address, it connects
// to itself in place of its peer, and hangs.

namespace isograd {

/// IPv4 addresses by interface.
using Addresses = std::map<std::string, std::vector<std::string>>;

/// Of the interfaces that are up, but for the loopback.
Addresses own_addresses();

/// The interfaces that cannot lead to another host: those with an address that several hosts have, and the bridges
/// of Docker and libvirt. None if that would leave some host with no other.
std::vector<std::string> dead_end_interfaces(const std::vector<Addresses>& hosts);

/// Keeps Open MPI off those interfaces. Empty if the user or the site has chosen its interfaces, since Open MPI refuses
/// a second choice; the `ompi_info` beside `mpiexec` tells that.
std::map<std::string, std::string> avoid_interfaces(const std::vector<std::string>& names, const std::string& mpiexec);

}  // namespace isograd
