#pragma once

#include "harness/cluster/network.hpp"
#include "harness/cluster/python.hpp"
#include "harness/protocol/job.hpp"

namespace isograd {

/// For a worker that sends nothing through UCX. MPI loads it all the same, and its hooks on memory spin for 0.4 s.
inline std::map<std::string, std::string> without_ucx() { return {{"UCX_MEM_EVENTS", "no"}}; }

/// What one host has.
struct Host {
  /// Asks the worker, and NVML. Throws if the worker cannot start.
  static Host here(const fs::path& worker);

  /// Adds what another rank of this host sees, since a launcher may give each only some cores and GPUs.
  void merge(const Host& other);
  int cores() const;

  std::string name;
  std::string version;  ///< Of isograd.
  std::string system;
  std::string cpu;
  /// How many there are in each set that a rank was given. Containers on one machine can have the same set.
  std::map<std::string, int> core_sets;
  int64_t memory_bytes = 0;
  Addresses addresses;
  Probe libraries;
  std::optional<PythonFacts> python;  ///< Empty unless a case needs it.
  /// Those that a job may use here, even if this build of isograd cannot.
  Strings gpu_uuids;
  /// For each of those, its link to each, in the words of `nvidia-smi topo`.
  std::vector<Strings> gpu_links;
  int slots = 0;  ///< As in HostEntry.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(name, version, system, cpu, core_sets, memory_bytes);
    ISOGRAD_OPTIONAL_FIELDS(addresses);
    ISOGRAD_FIELDS(libraries, python, gpu_uuids, gpu_links);
  }
};

}  // namespace isograd
