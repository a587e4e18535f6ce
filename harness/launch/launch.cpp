#include "harness/launch/launch.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "harness/launch/keeper.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/processes.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

constexpr size_t lines_shown = 12;

/// Defaults, which the user's own environment overrides.
std::map<std::string, std::string> rank_environment(const RankProgram& program, const fs::path& shared_memory) {
  std::map<std::string, std::string> variables = {
      {"OMP_NUM_THREADS", "1"},
      {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
      {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
      // All ranks are on this host, so no network is needed, or searched for.
      {"OMPI_MCA_pml", "ob1"},
      {"OMPI_MCA_btl", "self,vader"},
      {"OMPI_MCA_coll", "^ucc,hcoll"},
      {"GLOO_SOCKET_IFNAME", "lo"},
      {"OMPI_MCA_btl_vader_backing_directory", shared_memory},
      // Open MPI does not see a container's CPU quota, and would spin.
      {"OMPI_MCA_mpi_yield_when_idle", program.shares_cores ? "1" : "0"},
  };
  std::erase_if(variables, [](const auto& entry) { return environment_variable(entry.first.c_str()).has_value(); });
  // What a killed launcher leaves behind is then removed with the folder.
  variables["TMPDIR"] = shared_memory;
  // Python ranks go back to this one, since they keep a compiler's cache there.
  variables["ISOGRAD_TMPDIR"] = environment_variable("TMPDIR").value_or("");
  variables[pin_variable] = program.pinned ? "1" : "0";
  return variables;
}

Command launch_command(const Programs& programs, const Machine& machine, const RankProgram& program,
                       const LaunchFolder& folder, const fs::path& shared_memory, int log) {
  write_json(folder.job(), program.job);
  std::vector<std::string> arguments = {programs.mpiexec, "-n", cat(program.world_size)};
  if (machine.libraries.versions.at("mpi").starts_with("Open MPI"))
    arguments.insert(arguments.end(), {"--oversubscribe", "--bind-to", "none"});
  arguments.insert(arguments.end(), {programs.self, keeper_command, folder.path});
  std::ranges::copy(program.command, std::back_inserter(arguments));
  arguments.push_back(folder.path);
  return {
      .arguments = arguments, .environment = rank_environment(program, shared_memory), .output = log, .errors = log};
}

}  // namespace

ScratchFolder::ScratchFolder(const fs::path& parent) {
  std::string name = fs::absolute(parent) / ".isograd-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(),
                            cat("cannot make a folder in ", printable(parent.string())));
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Launch::Launch(const Programs& programs, const Machine& machine, const RankProgram& program, const fs::path& parent)
    : scratch_(parent),
      shared_memory_(access("/dev/shm", W_OK) == 0 ? fs::path("/dev/shm") : fs::temp_directory_path()),
      folder_{scratch_.path()},
      world_size_(program.world_size),
      log_(folder_.launcher_log(), O_WRONLY | O_CREAT | O_APPEND),
      launcher_(launch_command(programs, machine, program, folder_, shared_memory_.path(), log_.descriptor())),
      progressed_at_(seconds_now()),
      looked_at_(progressed_at_) {}

Launch::~Launch() {
  launcher_.stop(0);
  // The keepers and ranks are dying with their parents, and fall to this process. Waiting frees their GPUs first.
  try {
    for (const RankState& rank : look(false)) {
      if (!rank.record) continue;
      for (const pid_t pid : {rank.record->keeper_pid, rank.record->worker_pid}) {
        if (pid > 0 && waitpid(pid, nullptr, WNOHANG) == 0 && kill(pid, SIGKILL) == 0) waitpid(pid, nullptr, 0);
      }
    }
  } catch (const std::exception&) {
    // Without the records there is nothing to wait for; the ranks die all the same.
    return;
  }
}

RankStates Launch::look(bool closely) const {
  RankStates ranks(world_size_);
  for (int rank = 0; rank < world_size_; ++rank) {
    RankState& state = ranks[rank];
    state.record = read_record(folder_.record(rank));
    if (!closely || !state.record) continue;
    state.stopped = process_state(state.record->worker_pid).value_or(ProcessState{}).stopped;
    state.output = read_tail(folder_.log(rank), lines_shown);
  }
  return ranks;
}

std::optional<Json> Launch::done(size_t index) const {
  if (!fs::exists(folder_.done(index))) return std::nullopt;
  return std::make_optional(read_json(folder_.done(index)));
}

Telemetry Launch::telemetry(double until) {
  Telemetry result{{}, {}, assumed_gpus()};
  for (const RankState& rank : look(false)) result.pids.push_back(rank.record ? rank.record->worker_pid : 0);
  std::ifstream file(folder_.telemetry());
  file.seekg(telemetry_read_);
  // A last line with no end is still being written.
  for (std::string line; std::getline(file, line) && !file.eof();) {
    const auto sample = decode<Sample>(Json::parse(line));
    if (sample.time > until) break;
    result.samples.push_back(sample);
    // With nothing to read, the one sample says why, and serves every case.
    if (!sample.gpus.empty() || sample.cpu_joules) telemetry_read_ = file.tellg();
  }
  return result;
}

std::optional<Finding> Launch::check(double timeout) {
  const std::optional<int> launcher_status = launcher_.poll();
  const RankStates glance = look(false);
  uint64_t progress = 0;
  waits_for_judge_ = false;
  for (const RankState& rank : glance) {
    if (!rank.record) continue;
    progress += rank.record->progress;
    started_ = started_ || rank.record->activity != FlightRecord::Activity::Starting;
    waits_for_judge_ = waits_for_judge_ || (rank.record->activity == FlightRecord::Activity::WaitingForJudge &&
                                            !process_state(rank.record->worker_pid).value_or(ProcessState{}).stopped);
  }
  // A long gap between looks means that the whole job was suspended, which is no hang.
  const double now = seconds_now();
  const bool was_suspended = now - std::exchange(looked_at_, now) > 5;
  if (std::exchange(progress_, progress) != progress || waits_for_judge_ || was_suspended) progressed_at_ = now;

  // Loading LibTorch on every rank can take a minute on a busy or network file system.
  const double patience = started_ ? timeout : std::max(timeout, 120.0);
  const bool died = launcher_status || find_crash(glance);
  if (!died && now - progressed_at_ < patience) return std::nullopt;

  // The first rank to die need not be the first whose keeper has said so.
  if (died) sleep_for(0.1);
  const RankStates ranks = look(true);
  if (std::optional<Finding> mismatch = find_mismatch(ranks)) return mismatch;
  if (std::optional<Finding> crash = find_crash(ranks)) return crash;
  if (!launcher_status) return explain_hang(ranks, patience);
  return Finding{.code = started_ ? "crash" : "launch-failed",
                 .message = cat("the launcher ", describe_ending(*launcher_status),
                                " before the ranks were done. Its output ends:"),
                 .details = read_tail(folder_.launcher_log(), lines_shown)};
}

void Launch::keep_logs(const fs::path& folder) const {
  fs::create_directories(folder);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.path)) {
    if (entry.path().extension() == ".log") fs::copy(entry.path(), folder, fs::copy_options::overwrite_existing);
  }
}

void Launch::finish() { launcher_.ends_within(5); }

}  // namespace isograd
