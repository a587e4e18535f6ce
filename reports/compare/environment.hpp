#pragma once

#include "reports/compare/comparison.hpp"

namespace isograd {

using Facts = std::vector<std::pair<std::string, std::string>>;

/// A report's environment as lines to read and compare, such as "versions.nccl" and "devices".
Facts environment_facts(const Report& report);
/// The kinds and numbers of a host's devices. Runs with the same can be pooled.
std::string hardware_of(const Report& report);
std::vector<EnvironmentDifference> environment_differences(const std::vector<Report>& runs);

}  // namespace isograd
