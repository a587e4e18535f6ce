#pragma once

#include "harness/cluster/host.hpp"
#include "harness/cluster/launcher.hpp"
#include "harness/spec/case.hpp"

namespace isograd {

/// isograd's own files, which lie beside it.
struct Programs {
  /// `python` replaces the default interpreter.
  static Programs locate(const std::string& python = "");

  /// `program`, in an environment with the case's fault if that is one of the machine.
  Strings command(const fs::path& program, bool coarse_matmul) const;

  fs::path self;
  fs::path worker;
  fs::path judge;
  fs::path libraries;
  std::string mpiexec;
  Python python;
};

struct DeviceRequest {
  std::string device = "auto";
  std::string backend = "auto";
  bool share_devices = false;
  LaunchRequest launch = {};
};

/// All that a run can use.
struct Machine {
  /// This host alone. Throws if the worker cannot start.
  static Machine probe(const Programs& programs, bool needs_python = false);

  /// How many of the ranks each of `hosts` gets.
  std::vector<int> spread(int world_size) const;
  bool shares_cores(int world_size) const;
  /// Throws UsageError if this machine cannot do what was asked.
  Placement place(const DeviceRequest& request, const Case& c) const;
  /// Throws UsageError unless the judge can rerun on one device what ranks did on GPUs.
  void require_local_gpu() const;
  /// Why Python cannot serve on some host, if it was asked for.
  std::optional<std::string> python_problem(const std::vector<PythonPackage>& needed) const;
  /// Why the case's ranks do not fit here, if they do not.
  std::optional<std::string> obstacle(const Case& c, const Placement& placement) const;
  /// The UUIDs of the GPUs that so many ranks use on this host.
  Strings gpus_of(const Placement& placement, int world_size) const;
  /// The report's `environment`, but for the backends.
  Json describe() const;

  Programs programs;
  Host local;               ///< Where isograd and the judge run.
  std::vector<Host> hosts;  ///< Where the ranks run.
  Launcher launcher;
};

}  // namespace isograd
