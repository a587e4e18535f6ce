#include "harness/launch/keeper.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "harness/launch/process.hpp"
#include "harness/protocol/flight_record.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

int launcher_says(const std::vector<const char*>& names) {
  // Innermost first: mpiexec inside a Slurm allocation leaves Slurm's variables in place.
  for (const char* name : names) {
    if (const auto rank = parse_integer(environment_variable(name).value_or(""))) return static_cast<int>(*rank);
  }
  fail("the launcher did not say which rank this is");
}

}  // namespace

int keep_rank(const LaunchFolder& launch, const std::vector<std::string>& program) {
  // isograd, the launcher, the keeper and the rank each die with their parent, so no rank outlives a run.
  const pid_t launcher = getppid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) return 1;

  const int rank = launcher_says({"OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"});
  const int local_rank =
      launcher_says({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", "PMI_RANK", "PMIX_RANK"});
  const MappedRecord mapped(launch.record(rank), MappedRecord::Mode::Create);
  FlightRecord& record = mapped.get();
  record.keeper_pid = getpid();
  const File log(launch.log(rank), O_WRONLY | O_CREAT | O_APPEND);
  Process worker({.arguments = program,
                  .environment = {{rank_variable, cat(rank)}, {local_rank_variable, cat(local_rank)}},
                  .output = log.descriptor(),
                  .errors = log.descriptor(),
                  .own_group = false});
  record.worker_pid = worker.pid();
  record.wait_status = worker.wait();
  record.ended_at = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  return record.wait_status == 0 ? 0 : 1;
}

}  // namespace isograd
