#include "harness/worker/rank.hpp"

#include <ATen/DeviceAccelerator.h>

#include <atomic>

#include "harness/comm/null.hpp"
#include "harness/faults/faults.hpp"

#include "harness/measure/memory.hpp"
#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/support/system.hpp"
#include "harness/worker/collectives.hpp"
#include "harness/worker/peak.hpp"
#include "harness/worker/state_files.hpp"
#include "harness/worker/trial.hpp"
#include "reference/precision.hpp"

namespace isograd {
namespace {

std::string describe(const Instruction& instruction, const Architecture& model) {
  constexpr std::array names = {"gather", "release",  "forward", "backward", "weights",
                                "reduce", "exchange", "route",   "count"};
  const Op op = instruction.op;
  const char* name = names.at(static_cast<size_t>(op));
  if (op == Op::Forward || op == Op::Backward || op == Op::Weights || op == Op::Route)
    return fmt::format("{} {}, pass {}", name, model.segments[instruction.target].prefix, instruction.pass);
  return op == Op::Exchange || op == Op::Count ? name : fmt::format("{} unit {}", name, instruction.target);
}

at::Device claim_device(const Placement& placement, int local_rank) {
  if (placement.device == "cpu") return at::kCPU;
  const GpuSupport support = probe_gpus();
  if (support.gpus.empty()) fail("this rank has no GPU: {}", support.why_none);
  if (at::Device(placement.device).type() != support.type)
    fail("the case is placed on {}, but this rank's LibTorch has {}", placement.device,
         c10::DeviceTypeName(support.type, /*lower_case=*/true));
  // A launcher that binds GPUs leaves each rank one. Ranks that end up on the same GPU are caught by its UUID.
  const at::Device device(support.type, static_cast<at::DeviceIndex>(local_rank % std::ssize(support.gpus)));
  // NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
  if (placement.shares_devices) setenv("NCCL_HOSTID", fmt::format("{}-{}", host_name(), local_rank).c_str(), 1);
  at::globalContext().lazyInitDevice(support.type);
  at::accelerator::setDeviceIndex(device.index());
  return device;
}

CallTracker tracker_of(FlightRecord& record) {
  return {[&record] { return record.call_count - 1; },
          [&record](std::optional<int64_t> oldest) {
            std::atomic_ref(record.on_device).store(static_cast<int32_t>(oldest.value_or(-1) + 1));
          }};
}

}  // namespace

Rank::Rank(const Job& job, const MpiSession& session, FlightRecord& record)
    : job_(job),
      session_(&session),
      record_(record),
      rank_(session.world()->rank()),
      device_(claim_device(job.placement, session.local_rank())),
      nccl_(job.placement.backend == "nccl" ? connect_nccl(session.world(), device_, tracker_of(record)) : nullptr),
      world_(logged(nccl_ ? nccl_ : session.world(), meter_)) {}

Rank::Rank(const Job& job, int local_rank, FlightRecord& record)
    : job_(job),
      record_(record),
      device_(claim_device(job.placement, local_rank)),
      world_(logged(std::make_shared<NullCommunicator>(0, 1), meter_)) {}

std::optional<std::string> Rank::uuid_of(at::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return probe_gpus().gpus.at(static_cast<unsigned char>(device.index())).uuid;
}

void Rank::run(const LaunchFolder& launch) {
  for (size_t index = 0; index < job_.cases.size(); ++index) {
    const Case c = resolve_case(job_.cases[index].config);
    // Before the barrier, so that no rank's record holds the last case's calls once another's holds this one's.
    record_.begin_case();
    barrier();
    CaseEnding ending = perform(c, job_.cases[index]);
    // Each communicator holds hundreds of megabytes of the GPU, and a suite makes dozens.
    if (nccl_) nccl_->free_subgroups();
    ending.ended_at = seconds_now();
    if (rank_ == 0) write_json(launch.done(index), encode(ending));
  }
}

CaseEnding Rank::perform(const Case& c, const JobCase& item) {
  reference::configure_kernels(/*deterministic=*/false);
  if (item.mode == Mode::PeakFlops) return {.result = measure_peak_flops(device_, c.workload.precision)};
  if (item.mode == Mode::Collectives) return benchmark_collectives(c, world_, *session_->world(), device_);
  if (item.mode == Mode::Links) return {.result = encode(time_links(c.layout, *world_, *session_->world(), device_))};
  if (item.mode == Mode::Digest) return {.result = encode(digest_pass(c))};
  double seconds = -seconds_now();
  if (item.mode == Mode::TraceAndTime) traced_pass(c, item.trace);
  // What the timed pass reserves is then its own.
  if (!device_.is_cpu()) at::accelerator::emptyCache();
  barrier();
  seconds += seconds_now();
  // Also without a timed pass, since waiting for the judge keeps traces from piling up on the disk.
  std::optional<FileLock> quiet;
  if (rank_ == 0 && session_ != nullptr) {
    record_.activity = FlightRecord::Activity::WaitingForJudge;
    quiet.emplace(job_.quiet_lock);
  }
  barrier();
  seconds -= seconds_now();
  if (c.timed_steps > 0) timed_pass(c, item.trace, item.mode);
  // The judge's baseline needs the GPU's memory next.
  if (!device_.is_cpu()) at::accelerator::emptyCache();
  barrier();
  return {seconds + seconds_now()};
}

void Rank::barrier() {
  record_.activity = FlightRecord::Activity::AtBarrier;
  ++record_.progress;
  if (session_ != nullptr) session_->barrier();
  record_.activity = FlightRecord::Activity::Computing;
}

std::unique_ptr<Engine> Rank::make_engine(const Case& c, const Layout& layout, const std::string& fault,
                                          std::optional<Mode> mode) {
  if (rank_ >= layout.world_size()) return nullptr;
  EngineSetup setup{c.workload, plan_rank(c.workload, layout, make_schedule(layout), rank_), world_, device_};
  setup.plain_kernels = c.config.value("kernels", "") == "plain";
  setup.keeps_operands = !mode;
  if (mode == Mode::TimeWithoutCommunication)
    setup.world = logged(std::make_shared<NullCommunicator>(rank_, world_->size()), meter_);
  if (mode == Mode::Timeline) {
    setup.on_instruction = [this, model = Architecture(c.workload.model)](const Instruction& next) {
      meter_.label(describe(next, model));
    };
  }
  return fault.empty() ? make_native_engine(std::move(setup)) : make_faulty_engine(fault, std::move(setup));
}

void Rank::traced_pass(const Case& c, const fs::path& trace) {
  reference::configure_kernels(/*deterministic=*/true);
  fs::create_directories(trace);
  if (rank_ == 0) {
    const Placement& placement = job_.placement;
    write_json(trace::header_path(trace), encode(trace::Header{.version = c.trace_version(),
                                                               .config = subject_config(c),
                                                               .device = placement.device,
                                                               .shares_devices = placement.shares_devices,
                                                               .shares_cores = placement.shares_cores}));
  }
  const fs::path checkpoint = trace / "checkpoint";
  if (c.resume_from) {
    if (const std::unique_ptr<Engine> engine = make_engine(c, *c.resume_from, "")) {
      trace_steps(*engine, c, {0, c.resume_step}, trace);
      save_checkpoint(*engine, checkpoint, rank_);
    }
    barrier();
  }
  const std::unique_ptr<Engine> engine = make_engine(c, c.layout, c.inject);
  if (!engine) return;
  if (c.resume_from) load_checkpoint(*engine, checkpoint, c.resume_from->world_size());
  trace_steps(*engine, c, {c.resume_step, c.steps}, trace);
  trace::Manifest last = blank_manifest(c.steps);
  last.pieces = write_step(*engine, c, c.steps, trace::step_folder(trace, c.steps), rank_);
  trace::write_manifest(trace::step_folder(trace, c.steps), last);
}

void Rank::trace_steps(Engine& engine, const Case& c, Range steps, const fs::path& trace) {
  for (auto step = static_cast<int>(steps.begin); step < steps.end; ++step) {
    const fs::path folder = trace::step_folder(trace, step);
    meter_.begin_step(step, /*timed=*/false);
    engine.compute_gradients(step);
    meter_.pause();
    std::vector<trace::Piece> pieces = write_step(engine, c, step, folder, rank_);
    write_choices(engine, trace::choices_path(trace, /*timed=*/false, step, rank_));
    meter_.resume();
    engine.update(step);
    trace::Manifest manifest = end_step(engine, step);
    manifest.pieces = std::move(pieces);
    trace::write_manifest(folder, manifest);
  }
}

void Rank::timed_pass(const Case& c, const fs::path& trace, Mode mode) {
  const std::unique_ptr<Engine> engine = make_engine(c, c.layout, c.inject, mode);
  reference::configure_kernels(/*deterministic=*/false);
  barrier();
  if (!engine) return;
  trace::TimedPass pass;
  for (int step = 0; step < c.warmup_steps + c.timed_steps; ++step) {
    if (mode == Mode::Timeline && step == c.warmup_steps) meter_.record_slices();
    meter_.begin_step(step, /*timed=*/true);
    engine->compute_gradients(step);
    meter_.label("clip and update");
    engine->update(step);
    pass.steps.push_back(end_step(*engine, step));
    if (mode == Mode::TraceAndTime && step < trace::most_gated_curve_steps)
      write_choices(*engine, trace::choices_path(trace, /*timed=*/true, step, rank_));
  }
  fs::create_directories(trace::timed_path(trace, rank_).parent_path());
  if (mode == Mode::Timeline) write_json(slices_path(trace, rank_), encode(meter_.take_slices()));
  write_json(trace::timed_path(trace, rank_), encode(pass));
}

Training Rank::digest_pass(const Case& c) {
  reference::configure_kernels(/*deterministic=*/true);
  const std::unique_ptr<Engine> engine = make_engine(c, c.layout, c.inject, Mode::Digest);
  Training training{{}, INFINITY, INFINITY};
  uint64_t hash = 0;
  const auto add = [&](StateKind kind) {
    for (const Shard& shard : engine->shards(kind)) hash = scramble(hash + trace::digest(shard.values));
  };
  for (int step = 0; step < c.steps + c.timed_steps; ++step) {
    meter_.begin_step(step, /*timed=*/false);
    engine->compute_gradients(step);
    meter_.pause();
    add(StateKind::Gradient);
    meter_.resume();
    engine->update(step);
    const trace::Timing timing = end_step(*engine, step).timing.value_or(trace::Timing{});
    add(StateKind::Parameter);
    training.seconds = std::min(training.seconds, timing.step_seconds);
    training.cpu_seconds = std::min(training.cpu_seconds, timing.cpu_seconds);
  }
  training.digest = hash_name(hash);
  return training;
}

PairExchange Rank::exchange_with(const CommunicatorPtr& pair,
                                 const std::function<CommunicatorPtr(CommunicatorPtr)>& wrap) {
  const CommunicatorPtr link =
      logged(wrap(job_.placement.backend == "nccl" ? connect_nccl(pair, device_, tracker_of(record_)) : pair), meter_);
  const std::vector<TimedCall> calls = time_sizes(*link, Operation::Exchange, *pair, device_);
  const TimedCall sum = time_call(Trial(*link, Operation::AllReduce, calls.back().bytes, device_), *pair);
  const auto is_right = [](const TimedCall& call) { return call.wrong_ranks.empty(); };
  return {is_right(sum) && std::ranges::all_of(calls, is_right), calls.back().bytes, calls.back().seconds,
          calls.back().cpu_seconds};
}

trace::Manifest Rank::blank_manifest(int step) const {
  trace::Manifest manifest;
  manifest.rank = rank_;
  manifest.step = step;
  manifest.host = host_name();
  manifest.device = device_.str();
  manifest.device_uuid = uuid_;
  return manifest;
}

trace::Manifest Rank::end_step(Engine& engine, int step) {
  trace::Manifest manifest = blank_manifest(step);
  // First, since reading the totals spins until a GPU is done, which would count as the host's work.
  meter_.end_step(manifest);
  const StepTotals totals = engine.totals();
  const MemoryUse use = tensor_memory(device_);
  const StateBytes state = engine.state_bytes();
  manifest.memory = {use.live, use.peak, state.parameters, state.gradients, state.optimizer, use.reserved};
  manifest.loss_sum = totals.loss_sum;
  manifest.loss_tokens = totals.loss_tokens;
  manifest.tokens = totals.tokens;
  manifest.rows = totals.rows;
  manifest.positions = totals.positions;
  if (totals.loss_scale) manifest.scaling = {*totals.loss_scale, totals.is_skipped};
  if (totals.grad_norm) manifest.clipping = {*totals.grad_norm};
  manifest.lr = totals.lr;
  return manifest;
}

}  // namespace isograd
