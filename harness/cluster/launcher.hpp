#pragma once

#include "harness/cluster/hosts.hpp"
#include "harness/cluster/network.hpp"

namespace isograd {

/// Where the user wants the ranks, as given.
struct LaunchRequest {
  std::string hosts;
  std::string launcher;

  /// The words that give a command the same.
  void add_to(std::vector<std::string>& words) const;
};

/// The command that starts ranks: MPI's own, here or on a list of hosts, or else one of the user's.
class Launcher {
 public:
  /// For ranks on this host. `mpi` is the library's name and version.
  Launcher(std::string mpiexec, const std::string& mpi);

  /// With no hosts asked for inside a Slurm allocation, they are the allocation's. Throws UsageError.
  void follow(const LaunchRequest& request);

  /// Whether all ranks are sure to be this process's descendants.
  bool is_local() const { return hosts_.empty() && own_.empty(); }
  /// Empty if it is local, or if the user's command chooses them.
  const std::vector<HostEntry>& hosts() const { return hosts_; }
  /// Some of those, from now on.
  void keep_to(std::vector<HostEntry> hosts) { hosts_ = std::move(hosts); }
  /// The words before a rank's program. `counts` has the ranks of each of hosts().
  std::vector<std::string> command(int world_size, const std::vector<int>& counts) const;
  /// Keeps MPI to the interfaces that can join these hosts.
  void route_between(const std::vector<Addresses>& hosts);
  /// What the command and its ranks get in place of this process's own.
  const std::map<std::string, std::string>& variables() const { return variables_; }
  /// For the report.
  std::string describe() const;

 private:
  std::string mpiexec_;
  bool is_open_mpi_ = false;
  std::vector<std::string> own_;
  std::vector<HostEntry> hosts_;
  bool is_allocation_ = false;
  std::map<std::string, std::string> variables_;
};

}  // namespace isograd
