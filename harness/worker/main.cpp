// isograd-worker FOLDER    one rank of the job in that launch folder; isograd starts it through MPI's launcher.
// isograd-worker --triage FOLDER   the same for `isograd triage`.
// isograd-worker --probe   prints the libraries' versions and the GPUs as JSON.
// isograd-worker --export  gives another engine a case's inputs and first weights; see export.hpp.

#include <torch/version.h>

#include <iostream>
#include <system_error>

#include "harness/comm/gpu.hpp"
#include "harness/measure/memory.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/worker/export.hpp"
#include "harness/worker/rank.hpp"
#include "harness/worker/triage.hpp"
#include "reference/precision.hpp"

namespace isograd {
namespace {

Probe probe() {
  const GpuSupport support = probe_gpus();
  Probe result{{{"libtorch", TORCH_VERSION}, {"mpi", MpiSession::library_version()}, {"compiler", __VERSION__}},
               {},
               support.why_none,
               c10::DeviceTypeName(support.type, /*lower_case=*/true)};
  if (!support.cuda_version.empty())
    result.versions.insert({{"cuda", support.cuda_version}, {"nccl", support.nccl_version}});
  for (const Gpu& gpu : support.gpus)
    result.gpus.push_back({gpu.name, gpu.uuid, gpu.memory_bytes, gpu.compute_capability});
  return result;
}

void work(const LaunchFolder& launch, bool is_triage) {
  keep_freed_memory();
  count_cpu_tensors();
  reference::configure_kernels(/*deterministic=*/true);
  const auto rank = static_cast<int>(parse_integer(environment_variable(rank_variable).value_or("")).value_or(-1));
  if (rank < 0) fail("isograd-worker is started by isograd; use `isograd run`");
  const MappedRecord record(environment_variable(record_variable).value_or(""), MappedRecord::Mode::Open);
  if (is_triage) return serve_triage(launch, rank, record.get());
  const auto job = decode<Job>(read_json(launch.job()));
  const MpiSession session;
  if (session.world()->size() != job.world_size || session.world()->rank() != rank) {
    fail(
        "the launcher started rank {} of {}, but MPI says rank {} of {}; the launcher probably belongs to another MPI "
        "than {}",
        rank, job.world_size, session.world()->rank(), session.world()->size(), MpiSession::library_version());
  }
  try {
    Rank(job, session, record.get()).run(launch);
  } catch (const std::system_error& error) {
    if (is_disk_full(error)) record.get().failure = FlightRecord::Failure::DiskFull;
    throw;
  }
}

}  // namespace
}  // namespace isograd

int main(int argc, char** argv) {
  try {
    const bool is_triage = argc == 3 && std::string_view(argv[1]) == isograd::triage_option;
    if (argc != 2 && !is_triage) isograd::fail("isograd-worker is started by isograd; use `isograd run`");
    if (std::string_view(argv[1]) == "--probe") {
      std::cout << isograd::dump(isograd::encode(isograd::probe())) << '\n';
    } else if (std::string_view(argv[1]) == "--export") {
      isograd::serve_exports(std::cin, std::cout);
    } else {
      isograd::work({argv[argc - 1]}, is_triage);
    }
    return 0;
  } catch (const c10::Error& error) {
    std::cerr << "error: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  // Destructors of MPI and CUDA could wait for ranks that are stuck.
  std::_Exit(1);
}
