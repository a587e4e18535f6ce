#include "harness/cluster/network.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <array>
#include <cstring>
#include <set>

#include "harness/support/files.hpp"
#include "harness/support/process.hpp"
#include "harness/support/text.hpp"

namespace isograd {

Addresses own_addresses() {
  Addresses addresses;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    sockaddr_in address{};
    std::memcpy(&address, entry->ifa_addr, sizeof address);
    std::array<char, INET_ADDRSTRLEN> text{};
    addresses[entry->ifa_name].emplace_back(inet_ntop(AF_INET, &address.sin_addr, text.data(), text.size()));
  }
  freeifaddrs(first);
  return addresses;
}

Strings dead_end_interfaces(const std::vector<Addresses>& hosts) {
  std::map<std::string, std::set<const Addresses*>> owners;
  for (const Addresses& host : hosts) {
    for (const auto& [name, addresses] : host) {
      for (const std::string& address : addresses) owners[address].insert(&host);
    }
  }
  std::set<std::string> names;
  for (const Addresses& host : hosts) {
    for (const auto& [name, addresses] : host) {
      const bool repeated = std::ranges::any_of(addresses, [&](const auto& own) { return owners[own].size() > 1; });
      if (repeated || name.starts_with("docker") || name.starts_with("virbr")) names.insert(name);
    }
  }
  const auto has_another = [&](const Addresses& host) {
    return std::ranges::any_of(host, [&](const auto& entry) { return !names.contains(entry.first); });
  };
  if (hosts.size() < 2 || !std::ranges::all_of(hosts, has_another)) return {};
  return {names.begin(), names.end()};
}

std::map<std::string, std::string> avoid_interfaces(const Strings& names, const std::string& mpiexec) {
  if (names.empty()) return {};
  std::string settings;
  try {
    const fs::path tool = fs::path(mpiexec).replace_filename("ompi_info");
    settings = run_briefly({tool, "--parsable", "--level", "9", "--param", "btl", "tcp"}).text;
  } catch (const std::runtime_error&) {
    // It is another MPI.
    return {};
  }
  for (const char* name : {"btl_tcp_if_include", "btl_tcp_if_exclude"}) {
    if (settings.find(fmt::format("{}:source:default", name)) == std::string::npos) return {};
  }
  // The first two are Open MPI's own default.
  return {{"OMPI_MCA_btl_tcp_if_exclude", "127.0.0.1/8,sppp," + join(names, ",")}};
}

}  // namespace isograd
