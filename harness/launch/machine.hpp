#pragma once

#include "harness/launch/python.hpp"
#include "harness/plan/case.hpp"
#include "harness/protocol/job.hpp"

namespace isograd {

/// isograd's own files, which lie beside it.
struct Programs {
  /// `python` replaces the default interpreter.
  static Programs locate(const std::string& python = "");

  /// `program`, in an environment with the case's fault if that is one of the machine.
  std::vector<std::string> command(const fs::path& program, bool coarse_matmul) const;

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
};

struct Machine {
  /// Asks the worker. Throws if that cannot start.
  static Machine probe(const Programs& programs);

  /// Throws UsageError if this machine cannot do what was asked.
  Placement place(const DeviceRequest& request, const Case& c) const;
  /// Why the case cannot run here, if it cannot. `judged` asks for room for its one-device rerun too.
  std::optional<std::string> obstacle(const Case& c, const Placement& placement, bool judged = true) const;
  /// The UUIDs of the GPUs that so many ranks use.
  std::vector<std::string> gpus_of(const Placement& placement, int world_size) const;
  /// The report's `environment`, but for the backends.
  Json describe() const;

  Probe libraries;
  /// Empty unless a case needs Python.
  std::optional<PythonFacts> python;
  std::string cpu;
  int cores = 1;
  int64_t memory_bytes = 0;
};

/// The variables of this process's environment that can change results or speed.
std::map<std::string, std::string> relevant_variables();

}  // namespace isograd
