#include "harness/launch/keeper.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <fstream>
#include <iostream>
#include <span>

#include "harness/cluster/transport.hpp"
#include "harness/cluster/variables.hpp"
#include "harness/launch/load.hpp"
#include "harness/launch/orphans.hpp"
#include "harness/protocol/flight_record.hpp"
#include "harness/protocol/rendezvous.hpp"
#include "harness/support/error.hpp"
#include "harness/support/process.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/launchers.hpp"
#include "harness/telemetry/processes.hpp"
#include "harness/telemetry/sampler.hpp"
#include "reports/model/findings.hpp"

namespace isograd {
namespace {

[[noreturn]] void give_up(Code code, const std::string& why) { throw FindingError({code, why + '.'}); }

/// One thread of each core first, so that two ranks share a core's threads only if they must.
void pin(int64_t turn, int64_t threads) {
  std::vector<int> cpus = allowed_cpus(0);
  std::ranges::stable_partition(cpus, [](int cpu) {
    int first = cpu;
    std::ifstream(fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >> first;
    return first == cpu;
  });
  if ((turn + 1) * threads > std::ssize(cpus))
    fail("the launcher left {} on {} for more ranks than that, so they cannot be timed on cores of their own",
         count_of(std::ssize(cpus), "core"), host_name());
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int64_t i = turn * threads; i < (turn + 1) * threads; ++i) CPU_SET(cpus.at(i), &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) fail("cannot bind the rank to its cores");
}

Launched identify(int world_size) {
  const std::optional<Launched> launched = launched_as(all_variables(), /*torchrun_first=*/false);
  if (!launched) fail("the launcher did not say which rank this is, as mpiexec and srun do");
  if (launched->world_size.value_or(world_size) != world_size || launched->rank >= world_size) {
    give_up(
        Code::WorldSizeMismatch,
        fmt::format(
            "the launcher started {}, but {} were asked for. In --launcher, write {{n}} for the number of ranks",
            launched->world_size ? count_of(*launched->world_size, "rank") : fmt::format("a rank {}", launched->rank),
            world_size));
  }
  return *launched;
}

/// Says where this rank is, and waits until isograd has heard that from all.
std::vector<RankLocation> rendezvous(const LaunchFolder& launch, int rank) {
  if (!fs::create_directory(launch.location(rank).parent_path()))
    give_up(Code::WorldSizeMismatch, fmt::format("the launcher started two processes as rank {}", rank));
  const double wall = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  write_json(launch.location(rank), encode(RankLocation{host_name(), cores_identity(), wall - seconds_now()}));
  for (; !fs::exists(launch.locations()); refresh_folder(launch.path)) {
    if (!fs::exists(launch.job())) fail("the launch was given up");
    sleep_for(0.02);
  }
  return decode<std::vector<RankLocation>>(read_json(launch.locations()));
}

/// A network file system does not carry stores into a mapped file, and it is sure to carry a write only once the file
/// is closed. So a remote rank maps memory of its own host, and its keeper copies that to the launch folder.
class Relay {
 public:
  explicit Relay(fs::path target) : target_(std::move(target)), memory_(memfd_create("flight-record", 0)) {
    if (memory_ < 0 || ftruncate(memory_, sizeof(FlightRecord)) != 0) fail("{}", std::strerror(errno));
    const MappedRecord published(target_, MappedRecord::Mode::Create);
  }

  /// The worker inherits the descriptor.
  std::string path() const { return fmt::format("/proc/self/fd/{}", memory_); }

  /// The calls are most of a record, and matter only once the rank stands still.
  void publish(const FlightRecord& record, File& log, bool is_last = false) {
    FlightRecord copy = record;
    const uint64_t mark = copy.progress + static_cast<uint64_t>(copy.call_count);
    copy.moving = std::exchange(mark_, mark) != mark && !is_last;
    copy.stopped = process_state(copy.worker_pid).value_or(ProcessState{}).stopped;
    copy.beats = ++beats_;
    const bool whole = (std::exchange(was_moving_, copy.moving) && !copy.moving) || is_last;
    if (whole) log.sync();
    File(target_, O_WRONLY).write(&copy, whole ? sizeof copy : offsetof(FlightRecord, calls));
  }

 private:
  fs::path target_;
  int memory_;
  uint64_t mark_ = 0;
  uint16_t beats_ = 0;
  bool was_moving_ = false;
};

/// One keeper on each host reads its devices while steps are timed, so no engine has to.
class DeviceLog {
 public:
  explicit DeviceLog(fs::path path) : path_(std::move(path)) { write(); }

  bool has_source() const { return sampler_.has_source(); }
  void write() { std::ofstream(path_, std::ios::app) << dump(encode(sampler_.take())) + '\n'; }

 private:
  fs::path path_;
  Sampler sampler_;
};

int report_refusal(const Finding& finding) {
  std::cerr << fmt::format("{}{}\n", refusal_mark, dump(encode(finding)));
  return 1;
}

class Keeper {
 public:
  explicit Keeper(const LaunchFolder& launch)
      : launch_(launch),
        setup_(decode<LaunchSetup>(read_json(launch.setup()))),
        launched_(identify(setup_.world_size)) {
    local_rank_ = turn_ = launched_.local_rank.value_or(launched_.rank);
    if (setup_.remote) join_remote_launch();
    for (const auto& [name, value] : setup_.variables) setenv(name.c_str(), value.c_str(), 1);
    if (setup_.pinned) pin(turn_, threads_of_a_rank());
  }

  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  /// What the rank has started ends with it.
  ~Keeper() {
    end_orphans();
    // A launcher that is ending kills all keepers once one has left, and the others need time for the same.
    if (setup_.remote && interruption()) sleep_for(0.3);
  }

  int run(const Strings& program) {
    const int rank = launched_.rank;
    std::optional<Relay> relay;
    if (setup_.remote) relay.emplace(launch_.record(rank));
    const fs::path path = relay ? fs::path(relay->path()) : launch_.record(rank);
    const MappedRecord mapped(path, relay ? MappedRecord::Mode::Open : MappedRecord::Mode::Create);
    FlightRecord& record = mapped.get() = {};
    record.keeper_pid = getpid();
    File log(launch_.log(rank), O_WRONLY | O_CREAT | O_APPEND);
    supervise_signals();
    adopt_orphans();
    Variables variables = transport_variables(launch_.nccl_log(rank));
    variables.insert({{rank_variable, fmt::to_string(rank)},
                      {local_rank_variable, fmt::to_string(local_rank_)},
                      {record_variable, path}});
    Process worker({.arguments = program,
                    .environment = variables,
                    .output = log.descriptor(),
                    .errors = log.descriptor(),
                    .own_group = false});
    record.worker_pid = worker.pid();
    CoreMeter cores(worker.pid());
    std::optional<DeviceLog> devices;
    if (local_rank_ == 0 && !devices.emplace(launch_.telemetry(rank)).has_source()) devices.reset();
    for (int tick = 0; !worker.poll(); ++tick, sleep_until_signal(devices || relay ? 0.05 : 0.25)) {
      if (devices && (record.timed || (setup_.samples_all_steps && record.step >= 0))) devices->write();
      note_core_use(cores, record);
      // This throws once isograd has removed the folder, which ends a rank that its launcher can no longer reach.
      if (relay && (tick % 5 == 0 || interruption())) relay->publish(record, log, interruption().has_value());
      if (interruption()) return 1;
    }
    record.wait_status = worker.wait();
    record.ended_at = std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
    if (relay) relay->publish(record, log, /*is_last=*/true);
    end_orphans();
    // Once this keeper ends, the launcher kills the others, whose records may hold the cause and are not yet copied.
    for (int tick = 0; relay && record.wait_status != 0 && tick < 40 && !interruption(); ++tick) sleep_for(0.05);
    return record.wait_status == 0 ? 0 : 1;
  }

 private:
  /// Ever more seldom, so that it costs the rank's core nothing.
  static void note_core_use(CoreMeter& cores, FlightRecord& record) {
    if (const CoreUse& use = record.core_use; seconds_now() - use.at > std::max(0.2, use.seconds / 8))
      record.core_use = cores.read(record.timed);
  }

  void join_remote_launch() {
    const std::vector<RankLocation> locations = rendezvous(launch_, launched_.rank);
    const RankLocation& own = locations.at(launched_.rank);
    const std::span earlier(locations.data(), static_cast<size_t>(launched_.rank));
    local_rank_ = std::ranges::count(earlier, own.host, &RankLocation::host);
    turn_ = std::ranges::count(earlier, own.cores, &RankLocation::cores);
    if (std::ranges::count(locations, own.host, &RankLocation::host) == std::ssize(locations))
      setup_.defaults.merge(setup_.for_one_host);
    for (const auto& [name, value] : setup_.defaults) setenv(name.c_str(), value.c_str(), 0);
    // isograd's own paths are absolute, and a script that needs this folder will say that it misses it.
    std::error_code ignored;
    fs::current_path(setup_.folder, ignored);
  }

  const LaunchFolder& launch_;
  LaunchSetup setup_;
  Launched launched_;
  int64_t local_rank_ = 0;
  int64_t turn_ = 0;  ///< Among the ranks that may use the same cores.
};

}  // namespace

int keep_rank(const LaunchFolder& launch, const Strings& program) {
  // isograd, the launcher, the keeper and the rank each die with their parent, so no rank outlives a run.
  const pid_t launcher = getppid();
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != launcher) return 1;

  std::optional<Keeper> keeper;
  try {
    refresh_folder(launch.path.parent_path());
    if (!fs::exists(launch.setup()))
      give_up(Code::NoSharedFolder,
              fmt::format("{} does not see the folder that isograd writes to", printable(host_name())));
    keeper.emplace(launch);
  } catch (const FindingError& error) {
    return report_refusal(error.finding());
  } catch (const std::runtime_error& error) {
    return report_refusal({Code::LaunchFailed, printable(error.what()) + '.'});
  }
  return keeper->run(program);
}

}  // namespace isograd
