#include "harness/launch/launch.hpp"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "harness/cluster/variables.hpp"
#include "harness/launch/keeper.hpp"
#include "harness/launch/last_output.hpp"
#include "harness/launch/load.hpp"
#include "harness/launch/orphans.hpp"
#include "harness/support/secrets.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/launchers.hpp"
#include "harness/telemetry/processes.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

/// Without those that the user's own environment has.
Variables unless_set(Variables defaults) {
  std::erase_if(defaults, [](const auto& entry) { return environment_variable(entry.first.c_str()).has_value(); });
  return defaults;
}

Command attaching_command(const Machine& machine, const RankProgram& program, const LaunchFolder& folder, int log) {
  adopt_orphans();
  write_json(folder.job(), program.job);
  return {.arguments = program.command,
          .environment = {{"PYTHONPATH", machine.programs.python.attaching_path()}, {"ISOGRAD_ATTACH", folder.path}},
          .output = log,
          .errors = log,
          .signal_if_orphaned = SIGTERM};
}

Command launch_command(const Machine& machine, const RankProgram& program, const LaunchFolder& folder,
                       const fs::path& shared_memory, int log) {
  if (program.attaches) return attaching_command(machine, program, folder, log);
  const Variables anywhere = unless_set({{"OMP_NUM_THREADS", "1"},
                                         {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                         {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"},
                                         {"OMPI_MCA_coll", "^ucc,hcoll"},
                                         // Open MPI does not see a container's CPU quota, and would spin.
                                         {"OMPI_MCA_mpi_yield_when_idle", program.shares_cores ? "1" : "0"}});
  // No network is then needed, or searched for.
  const Variables on_one_host = unless_set({{"OMPI_MCA_pml", "ob1"},
                                            {"OMPI_MCA_btl", "self,vader"},
                                            {"GLOO_SOCKET_IFNAME", "lo"},
                                            {"NCCL_SOCKET_IFNAME", "lo"}});
  Command command{.arguments = machine.launcher.command(program.world_size, machine.spread(program.world_size)),
                  .environment = anywhere,
                  .output = log,
                  .errors = log};
  LaunchSetup setup{
      program.world_size, program.pinned, program.is_script, !machine.launcher.is_local(), fs::current_path(), {},
      anywhere,           on_one_host};
  if (setup.remote) {
    carry_variables(setup);
    for (const auto& [name, value] : machine.launcher.variables()) {
      command.environment[name] = value;
      // srun does not carry Open MPI's variables if --export says not to.
      if (name.starts_with("OMPI_")) setup.defaults[name] = value;
    }
    // Only a launcher that lives can end the ranks on other hosts.
    command.signal_if_orphaned = SIGTERM;
  } else {
    command.environment.insert(on_one_host.begin(), on_one_host.end());
    const bool is_over_ob1 =
        on_one_host.contains("OMPI_MCA_pml") && machine.local.libraries.versions.at("mpi").starts_with("Open MPI");
    if (is_over_ob1 && !program.is_script) command.environment.merge(unless_set(without_ucx()));
    // What a killed launcher leaves behind is then removed with the folder.
    command.environment.merge(unless_set({{"OMPI_MCA_btl_vader_backing_directory", shared_memory}}));
    command.environment["TMPDIR"] = shared_memory;
    // Python ranks go back to this one, since they keep a compiler's cache there.
    command.environment["ISOGRAD_TMPDIR"] = environment_variable("TMPDIR").value_or("");
  }
  for (const auto& [name, value] : program.variables) setup.variables[name] = value;
  adopt_orphans();
  write_json(folder.job(), program.job);
  write_json(folder.setup(), encode(setup));
  append(command.arguments, {machine.programs.self, keeper_command, folder.path});
  append(command.arguments, program.command);
  command.arguments.push_back(folder.path);
  return command;
}

std::optional<Finding> find_refusal(const fs::path& launcher_log) {
  std::ifstream log(launcher_log);
  for (std::string line; std::getline(log, line);) {
    const size_t mark = line.find(refusal_mark);
    if (mark == std::string::npos) continue;
    const Json said = Json::parse(line.substr(mark + refusal_mark.size()), nullptr, /*allow_exceptions=*/false);
    if (said.is_object()) return decode<Finding>(said);
  }
  return std::nullopt;
}

}  // namespace

Launch::Launch(const Machine& machine, const RankProgram& program, const fs::path& parent)
    : scratch_(parent),
      shared_memory_(access("/dev/shm", W_OK) == 0 ? fs::path("/dev/shm") : fs::temp_directory_path()),
      folder_{scratch_.path()},
      world_size_(program.world_size),
      is_script_(program.is_script),
      attaches_(program.attaches),
      remote_(!attaches_ && !machine.launcher.is_local()),
      log_(folder_.launcher_log(), O_WRONLY | O_CREAT | O_APPEND),
      launcher_(launch_command(machine, program, folder_, shared_memory_.path(), log_.descriptor())),
      progressed_at_(seconds_now()),
      looked_at_(progressed_at_) {}

Launch::~Launch() {
  launcher_.stop(remote_ || attaches_ ? 5 : 0);
  // The keepers, the ranks and their children fall to this process. Waiting for them frees their GPUs. What a remote
  // launcher itself leaves may be meant to stay, as a shared ssh connection is.
  end_orphans(/*only_of_ranks=*/remote_);
}

std::optional<Finding> Launch::follow(const Supervision& supervision) {
  // The ranks may have had nothing to do until now.
  for (progressed_at_ = seconds_now();; sleep_for(supervision.poll_seconds)) {
    // Looked at first: work that was done before the job was lost is not what lost it.
    std::optional<Finding> trouble = check(supervision.timeout());
    if (supervision.is_done()) return std::nullopt;
    // A batch scheduler signals every process of a job, so the ranks may have died of what is stopping isograd.
    stop_if_interrupted();
    if (trouble) return trouble;
  }
}

bool Launch::failed_of(FlightRecord::Failure failure) const {
  return std::ranges::any_of(look(false),
                             [&](const RankState& rank) { return rank.record && rank.record->failure == failure; });
}

RankStates Launch::look(bool closely) const {
  RankStates ranks(world_size_);
  for (int rank = 0; rank < world_size_; ++rank) {
    RankState& state = ranks[rank];
    state.record = read_record(folder_.record(rank));
    if (locations_.contains(rank)) state.host = locations_.at(rank).host;
    if (!state.record) continue;
    state.silent = heard_.contains(rank) && state.record->ended_at == 0 && looked_at_ - heard_.at(rank).at > 1.5;
    if (closely || state.record->activity == FlightRecord::Activity::WaitingForJudge)
      state.stopped =
          remote_ ? state.record->stopped : process_state(state.record->worker_pid).value_or(ProcessState{}).stopped;
    if (closely) state.output = last_output(folder_.log(rank));
  }
  return ranks;
}

std::optional<Json> Launch::done(const std::string& part) const {
  if (remote_ || attaches_) refresh_folder(folder_.path);
  if (!fs::exists(folder_.done(part))) return std::nullopt;
  return std::make_optional(read_json(folder_.done(part)));
}

Telemetry Launch::telemetry(double until) {
  Telemetry result{{}, {}, assumed_gpus()};
  for (const RankState& rank : look(false)) result.pids.push_back(rank.record ? rank.record->worker_pid : 0);
  for (const auto& [rank, location] : locations_) {
    const RankLocation& first = locations_.begin()->second;
    result.clock_offsets.push_back(location.host == first.host ? 0 : location.clock_offset - first.clock_offset);
  }
  for (int rank = 0; rank < (remote_ ? world_size_ : 1); ++rank) {
    std::ifstream file(folder_.telemetry(rank));
    file.seekg(telemetry_read_[rank]);
    // A last line with no end is still being written.
    for (std::string line; std::getline(file, line) && !file.eof();) {
      const auto sample = decode<Sample>(Json::parse(line));
      if (sample.time + (remote_ ? result.clock_offsets.at(rank) : 0) > until) break;
      result.samples.push_back(sample);
      // With nothing to read, the one sample says why, and serves every case.
      if (!sample.gpus.empty() || sample.cpu_joules) telemetry_read_[rank] = file.tellg();
    }
  }
  return result;
}

Strings Launch::transports() {
  // With NCCL_DEBUG=INFO from the user, NCCL writes to the rank's output.
  for (int rank = 0; rank < world_size_; ++rank)
    transports_.read(fs::exists(folder_.nccl_log(rank)) ? folder_.nccl_log(rank) : folder_.log(rank));
  return transports_.found();
}

void Launch::gather_locations() {
  if (!remote_ || std::ssize(locations_) == world_size_) return;
  refresh_folder(folder_.path);
  std::vector<RankLocation> all;
  for (int rank = 0; rank < world_size_; ++rank) {
    if (!locations_.contains(rank)) {
      refresh_folder(folder_.location(rank).parent_path());
      if (!fs::exists(folder_.location(rank))) continue;
      locations_[rank] = decode<RankLocation>(read_json(folder_.location(rank)));
    }
    all.push_back(locations_[rank]);
  }
  if (std::ssize(all) == world_size_) write_json(folder_.locations(), encode(all));
}

bool Launch::note_progress(const RankStates& ranks, double now) {
  uint64_t progress = 0;
  waits_for_judge_ = false;
  for (int index = 0; index < world_size_; ++index) {
    const RankState& rank = ranks[index];
    if (!rank.record) continue;
    const FlightRecord& record = *rank.record;
    if (remote_ && (!heard_.contains(index) || heard_[index].beats != record.beats))
      heard_[index] = {record.beats, now};
    progress += record.progress;
    started_ = started_ || record.activity != FlightRecord::Activity::Starting;
    waits_for_judge_ = waits_for_judge_ ||
                       (record.activity == FlightRecord::Activity::WaitingForJudge && !rank.stopped && !rank.silent);
  }
  return std::exchange(progress_, progress) != progress || waits_for_judge_;
}

std::optional<Finding> Launch::check(double timeout) {
  const std::optional<int> launcher_status = launcher_.poll();
  const double now = seconds_now();
  // A look at remote ranks is a request to a file server for each.
  if (remote_ && !launcher_status && now - looked_at_ < std::min(0.05 + 1e-3 * world_size_, 2.0)) return std::nullopt;
  gather_locations();
  if (world_size_ == 0 && fs::exists(folder_.world())) world_size_ = read_json(folder_.world()).at("world_size");
  const RankStates glance = look(false);
  // A long gap between looks means that the whole job was suspended, which is no hang.
  const bool was_suspended = now - std::exchange(looked_at_, now) > (remote_ ? 30 : 5);
  if (note_progress(glance, now) || was_suspended) progressed_at_ = now;

  // Loading LibTorch on every rank can take a minute on a busy or network file system.
  const double patience = std::max(timeout, started_ ? (remote_ ? 2.0 : 0.0) : 120.0);
  const bool died = launcher_status || find_crash(glance);
  if (!died && now - progressed_at_ < patience) {
    // srun lets the other ranks go on when one has given up.
    return remote_ && !started_ ? find_refusal(folder_.launcher_log()) : std::nullopt;
  }
  // The first rank to die need not be the first whose keeper has said so.
  if (died) sleep_for(remote_ ? 1.0 : 0.1);
  return explain(launcher_status, patience);
}

Finding Launch::explain(const std::optional<int>& launcher_status, double patience) const {
  if (std::optional<Finding> refusal = find_refusal(folder_.launcher_log())) return *refusal;
  const RankStates ranks = look(true);
  if (std::optional<Finding> mismatch = find_mismatch(ranks)) return *mismatch;
  if (std::optional<Finding> crash = find_crash(ranks)) return *crash;
  // A launcher's own traceback would bury that of a script which failed before it was a rank.
  const fs::path early = folder_.path / "first-failure.log";
  const std::string output = last_output(world_size_ == 0 && fs::exists(early) ? early : folder_.launcher_log());
  if (world_size_ == 0) {
    return {.code = Code::LaunchFailed,
            .message = fmt::format(
                "the command {}, and none of its Python processes has started a process group or updated with Optax. "
                "They must "
                "keep PYTHONPATH and ISOGRAD_ATTACH, and see the output folder. {}",
                launcher_status ? describe_ending(*launcher_status) : "has run for " + format_seconds(patience),
                output.empty() ? "It printed nothing." : "Its output ends:"),
            .details = output};
  }
  if (launcher_status) {
    return {.code = started_ ? Code::Crash : Code::LaunchFailed,
            .message = fmt::format("the launcher {} before the ranks were done. {}", describe_ending(*launcher_status),
                                   output.empty() ? "It printed nothing." : "Its output ends:"),
            .details = output};
  }
  if (!remote_ || std::ssize(locations_) == world_size_) return explain_hang(ranks, patience, is_script_);
  return {.code = locations_.empty() ? Code::LaunchFailed : Code::WorldSizeMismatch,
          .message = fmt::format("the launcher started {} of {} in {}.", locations_.size(),
                                 count_of(world_size_, "rank"), format_seconds(patience)),
          .details = output};
}

void Launch::keep_logs(const fs::path& folder) const {
  fs::create_directories(folder);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_.path)) {
    if (entry.path().extension() != ".log") continue;
    std::ifstream log(entry.path());
    File kept(folder / entry.path().filename(), O_WRONLY | O_CREAT | O_TRUNC);
    for (std::string line; std::getline(log, line);) {
      line = Secrets::own().hide(line) + '\n';
      kept.write(line.data(), line.size());
    }
  }
}

std::optional<double> Launch::load(double own_cores) const {
  std::map<uint64_t, std::vector<CoreUse>> by_cores;
  std::set<uint64_t> here;
  for (const RankState& rank : look(false)) {
    if (!rank.record || rank.record->core_use.seconds <= 0) continue;
    by_cores[rank.record->core_use.cores].push_back(rank.record->core_use);
    if (!remote_ || rank.host == host_name()) here.insert(rank.record->core_use.cores);
  }
  std::optional<double> worst;
  for (const auto& [cores, ranks] : by_cores)
    worst = std::max(worst.value_or(0), share_taken(ranks, threads_of_a_rank(), here.contains(cores) ? own_cores : 0));
  return worst;
}

void Launch::finish() { launcher_.ends_within(5); }

}  // namespace isograd
