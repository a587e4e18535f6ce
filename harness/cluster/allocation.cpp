#include "harness/cluster/allocation.hpp"

#include <set>

#include "harness/cluster/transport.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

/// A launcher of the user's own may leave whole nodes out, which no rank then sees.
int64_t gpus_by_slurm() {
  const auto number = [](const char* name) {
    return parse_integer(split(environment_variable(name).value_or(""), ':').back()).value_or(0);
  };
  return std::max({number("SLURM_GPUS"), number("SLURM_GPUS_PER_NODE") * number("SLURM_JOB_NUM_NODES"),
                   number("SLURM_GPUS_PER_TASK") * number("SLURM_NTASKS")});
}

bool share_a_gpu(const std::vector<RankResult>& ranks) {
  std::set<std::string> used;
  return std::ranges::any_of(
      ranks, [&](const RankResult& rank) { return rank.device_uuid && !used.insert(*rank.device_uuid).second; });
}

std::optional<Finding> find_idle_gpus(const Machine& machine, int widest, const std::vector<RankResult>& ranks) {
  if (machine.launcher.is_local() || ranks.empty()) return std::nullopt;
  std::set<std::string> used;
  for (const RankResult& rank : ranks) {
    if (rank.device_uuid) used.insert(*rank.device_uuid);
    if (!rank.device_uuid && rank.device != "cpu") return std::nullopt;
  }
  int64_t seen = 0;
  int64_t busy = 0;
  Strings details;
  for (const Host& host : machine.hosts) {
    Strings idle = host.gpu_uuids;
    seen += std::ssize(idle);
    busy += static_cast<int64_t>(std::erase_if(idle, [&](const std::string& uuid) { return used.contains(uuid); }));
    if (!idle.empty()) details.push_back(fmt::format("{}: {}", host.name, join(idle)));
  }
  const int64_t allocated = std::max(seen, gpus_by_slurm());
  if (allocated > seen)
    details.push_back(fmt::format("{} more that Slurm allocated, and no rank sees", allocated - seen));
  const bool piled = share_a_gpu(ranks);
  if (busy == allocated || (std::ssize(ranks) < widest && !piled)) return std::nullopt;
  std::string cause =
      fmt::format("The largest case has {}; use a larger layout, or a smaller allocation.", count_of(widest, "rank"));
  if (used.empty()) cause = "The ranks ran on the CPU; see --device, and `isograd doctor`.";
  if (piled) cause = "Meanwhile ranks shared a GPU; check the launcher's placement and GPU binding.";
  return Finding{.code = Code::IdleGpus,
                 .message = fmt::format("{} of the {} GPUs that were allocated got no rank. {}", allocated - busy,
                                        allocated, cause),
                 .details = join(details, "\n"),
                 .warning = !piled};
}

}  // namespace

void review_launch(const Machine& machine, int widest, const Strings& transports, CaseResult& result) {
  result.transports = transports;
  Verdict verdict = result.verdict;
  // Ranks that are meant to share a GPU have only sockets. Those that just share cores have no such excuse.
  const std::optional<Finding> sockets =
      result.oversubscribed && share_a_gpu(verdict.ranks) ? std::nullopt : find_sockets(transports);
  for (const auto& finding : {find_idle_gpus(machine, widest, verdict.ranks), sockets}) {
    if (finding) verdict.add(*finding);
  }
  result.conclude(std::move(verdict));
}

}  // namespace isograd
