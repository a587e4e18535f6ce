#include "harness/launch/job_launch.hpp"

#include "harness/bench/round.hpp"
#include "harness/plan/fault_catalog.hpp"

namespace isograd {
namespace {

RankProgram program_for(const Programs& programs, const Machine& machine, const Placement& placement,
                        const std::vector<JobLaunch::Item>& items, const fs::path& scratch, bool pinned) {
  const Case& first = *items.front().c;
  Job job{first.world_size(), placement, scratch / "quiet.lock", {}, programs.worker, {}};
  for (const JobLaunch::Item& item : items) job.cases.push_back(item.job);
  const Host& host = machine.hosts.front();
  if (host.python && host.python->has_release(host.libraries.versions.at("libtorch")))
    job.memory_library = programs.libraries / "libisograd-memory.so";
  return {first.is_native() ? programs.command(programs.worker, has_coarse_matmul(first))
                            : programs.python.command("isograd.engine"),
          encode(job), job.world_size, placement.shares_cores,
          pinned && placement.device == "cpu" && !placement.shares_cores};
}

}  // namespace

JobLaunch::JobLaunch(const Programs& programs, const Machine& machine, const Placement& placement,
                     std::vector<Item> items, const fs::path& scratch, bool pinned)
    : items_(std::move(items)),
      ranks_(programs, machine, program_for(programs, machine, placement, items_, scratch, pinned), scratch) {}

std::optional<Finding> JobLaunch::follow(const Listener& listener, double poll_seconds) {
  for (size_t next = 0; listener.goes_on(); sleep_for(poll_seconds)) {
    // Looked at first: a case that was done before the job was lost is not the one that lost it.
    std::optional<Finding> trouble = ranks_.check(items_[next].c->timeout);
    while (const std::optional<Json> done = ranks_.done(next)) {
      const auto ending = decode<CaseEnding>(*done);
      const fs::path path = telemetry_path(items_[next].job.trace);
      refresh_folder(fs::path(items_[next].job.trace).parent_path());
      if (fs::exists(path.parent_path())) write_json(path, encode(ranks_.telemetry(ending.ended_at)));
      listener.on_done(next, ending);
      if (++next < items_.size()) continue;
      ranks_.finish();
      return std::nullopt;
    }
    if (trouble) return trouble;
  }
  return std::nullopt;
}

}  // namespace isograd
