#include "harness/telemetry/launchers.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "harness/support/text.hpp"

namespace isograd {

std::optional<Launched> launched_as(const Variables& variables, bool torchrun_first) {
  // The rank, the world size and the local rank.
  std::vector<std::array<std::string, 3>> launchers = {
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"},
      {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
      {"PMIX_RANK", "", ""}};
  launchers.insert(torchrun_first ? launchers.begin() : launchers.end(), {"RANK", "WORLD_SIZE", "LOCAL_RANK"});
  const auto number = [&](const std::string& name) -> std::optional<int> {
    const std::optional<int64_t> value = variables.contains(name) ? parse_integer(variables.at(name)) : std::nullopt;
    return value && *value >= 0 ? std::optional(static_cast<int>(*value)) : std::nullopt;
  };
  for (const auto& [rank, size, local_rank] : launchers) {
    // A batch script is task 0 of no step, and all that it starts inherits that.
    if (rank == "SLURM_PROCID" && !number(size)) continue;
    if (const std::optional<int> own = number(rank)) return Launched{*own, number(size), number(local_rank)};
  }
  return std::nullopt;
}

}  // namespace isograd
