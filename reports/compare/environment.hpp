#pragma once

#include "reports/compare/comparison.hpp"

namespace isograd {

using Facts = std::vector<std::pair<std::string, std::string>>;

/// A report's environment as a flat list, in words that are equal for equal set-ups.
Facts environment_facts(const Report& report);
Facts environment_facts(const RunHead& run, bool benched);
/// Equal for runs on the same kinds of device, and as many hosts.
std::string hardware_of(const RunHead& run);
std::vector<EnvironmentDifference> environment_differences(const std::vector<const Facts*>& runs);
/// Such as "versions.nccl from 2.27 to 2.28".
Strings environment_changes(const Facts& before, const Facts& after);

/// What one launch of a run could use.
struct Capacity {
  static Capacity of(const RunHead& run);

  /// Cores matter only where there are no GPUs.
  bool is_less_than(const Capacity& other) const {
    return hosts < other.hosts || gpus < other.gpus || (gpus == 0 && cores < other.cores);
  }
  std::string text() const;

  int64_t hosts = 0;
  int64_t gpus = 0;
  int64_t cores = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(hosts, gpus, cores); }
};

}  // namespace isograd
