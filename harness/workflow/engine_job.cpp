#include "harness/workflow/engine_job.hpp"

#include "harness/bench/round.hpp"
#include "harness/spec/fault_catalog.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

RankProgram program_for(const Driver& driver, const Placement& placement, std::span<const EngineCase> cases) {
  const Programs& programs = driver.machine.programs;
  const Case& first = cases.front().c;
  Job job{first.world_size(), placement, driver.quiet_lock(), {}, programs.worker, {}};
  for (const auto& [c, trace, mode] : cases) job.cases.push_back({trace, c.config, mode});
  const Host& host = driver.machine.hosts.front();
  if (host.python && host.python->has_release(host.libraries.versions.at("libtorch")))
    job.memory_library = programs.libraries / "libisograd-memory.so";
  const bool pinned = cases.front().mode != Mode::TraceAndTime && placement.device == "cpu" &&
                      !placement.shares_cores && first.processes() == job.world_size;
  return {first.engine->needs_python() ? programs.python.command(first.engine->python_module)
                                       : programs.command(programs.worker, has_coarse_matmul(first)),
          encode(job), first.processes(), placement.shares_cores, pinned};
}

std::string activity_of(const Launch& ranks) {
  const std::optional<FlightRecord> record = ranks.look(false).front().record;
  if (!record || record->step < 0) return "the ranks are starting";
  return fmt::format("the ranks are at {} step {}", record->timed ? "timed" : "traced", record->step);
}

EngineOutcome outcome_of(Launch& ranks, const EngineCase& run, const Placement& placement, const Json& said) {
  const fs::path& trace = run.trace;
  EngineOutcome outcome{decode<CaseEnding>(said), {}};
  if (placement.backend == "nccl") outcome.transports = ranks.transports();
  refresh_folder(trace.parent_path());
  if (const fs::path path = telemetry_path(trace); fs::exists(path.parent_path())) {
    Telemetry telemetry = ranks.telemetry(outcome.ending.ended_at);
    // The ranks of one process have one clock.
    if (run.c.processes() == 1) telemetry.clock_offsets.clear();
    write_json(path, encode(telemetry));
  }
  if (outcome.ending.unsupported) {
    outcome.trouble = Finding{Code::Unsupported, *outcome.ending.unsupported + "."};
    fs::remove_all(trace);
  }
  return outcome;
}

/// From case `first` on. Returns the first case that is left for another launch.
size_t launch_once(Driver& driver, const Placement& placement, std::span<const EngineCase> cases, const size_t first,
                   const EngineListener& listener) {
  Launch ranks = driver.launch(program_for(driver, placement, cases.subspan(first)));
  size_t next = first;
  double started = 0;
  Throttle progress(10);
  const auto start = [&] {
    started = seconds_now();
    progress = Throttle(10);
    if (next < cases.size()) listener.on_progress(next, "");
  };
  const auto is_done = [&] {
    for (; const std::optional<Json> said = ranks.done(next - first); ++next, start())
      listener.on_end(next, outcome_of(ranks, cases[next], placement, *said));
    if (next < cases.size() && !ranks.waits_for_judge() && progress.is_due())
      listener.on_progress(next, activity_of(ranks));
    return next == cases.size();
  };
  start();
  // While ranks are timed it looks seldom, since this process has no core of its own.
  const double poll_seconds = cases[first].mode == Mode::TraceAndTime ? 0.01 : 0.1;
  const auto trouble = driver.supervise(ranks, {is_done, [&] { return cases[next].c.timeout; }, poll_seconds});
  if (!trouble) ranks.finish();

  // Ranks that cannot even start would fail in the same way for each case.
  for (const size_t end = ranks.started() ? next + 1 : cases.size(); trouble && next < end; ++next, start()) {
    ranks.keep_logs(driver.folder_for(cases[next].c.id));
    listener.on_end(next, {{seconds_now() - started}, trouble});
  }
  return next;
}

}  // namespace

LaunchKind launch_kind(const Case& c) { return {c.engine->name, c.world_size(), c.processes(), has_coarse_matmul(c)}; }

void run_on_engine(Driver& driver, const Placement& placement, std::span<const EngineCase> cases,
                   const EngineListener& listener) {
  for (size_t next = 0; next < cases.size(); next = launch_once(driver, placement, cases, next, listener))
    stop_if_interrupted();
}

}  // namespace isograd
