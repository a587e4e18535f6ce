#include "harness/launch/keeper.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "harness/launch/process.hpp"
#include "harness/protocol/flight_record.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/processes.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

std::optional<int> launcher_says(const std::vector<const char*>& names) {
  // Innermost first: mpiexec inside a Slurm allocation leaves Slurm's variables in place.
  for (const char* name : names) {
    if (const auto rank = parse_integer(environment_variable(name).value_or(""))) return static_cast<int>(*rank);
  }
  return std::nullopt;
}

/// One thread of each core first, so that two ranks share a core's threads only if they must.
void pin(int local_rank) {
  std::vector<int> cpus = allowed_cpus(0);
  std::ranges::stable_partition(cpus, [](int cpu) {
    int first = cpu;
    std::ifstream(cat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >> first;
    return first == cpu;
  });
  const int64_t threads = parse_integer(environment_variable("OMP_NUM_THREADS").value_or("")).value_or(1);
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int64_t i = local_rank * threads; i < (local_rank + 1) * threads; ++i) CPU_SET(cpus.at(i), &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) fail("cannot bind the rank to its cores");
}

/// One keeper on each host reads its devices while steps are timed, so no engine has to.
void sample_devices(const LaunchFolder& launch, const FlightRecord& record, Process& worker) {
  Sampler sampler;
  std::ofstream file(launch.telemetry());
  const auto write = [&] { file << dump(encode(sampler.take())) << '\n' << std::flush; };
  write();
  for (; sampler.has_source() && !worker.poll(); sleep_for(0.05)) {
    if (record.timed) write();
  }
}

}  // namespace

int keep_rank(const LaunchFolder& launch, const std::vector<std::string>& program) {
  // isograd, the launcher, the keeper and the rank each die with their parent, so no rank outlives a run.
  const pid_t launcher = getppid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) return 1;

  const int rank = launcher_says({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"}).value_or(-1);
  if (rank < 0) fail("the launcher did not say which rank this is");
  const int local_rank =
      launcher_says({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}).value_or(rank);
  const MappedRecord mapped(launch.record(rank), MappedRecord::Mode::Create);
  FlightRecord& record = mapped.get();
  record.keeper_pid = getpid();
  const File log(launch.log(rank), O_WRONLY | O_CREAT | O_APPEND);
  if (environment_variable(pin_variable) == "1") pin(local_rank);
  Process worker({.arguments = program,
                  .environment = {{rank_variable, cat(rank)}, {local_rank_variable, cat(local_rank)}},
                  .output = log.descriptor(),
                  .errors = log.descriptor(),
                  .own_group = false});
  record.worker_pid = worker.pid();
  if (local_rank == 0) sample_devices(launch, record, worker);
  record.wait_status = worker.wait();
  record.ended_at = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  return record.wait_status == 0 ? 0 : 1;
}

}  // namespace isograd
