#include <cmath>

#include "harness/judge/checks/checks.hpp"
#include "harness/plan/cost.hpp"
#include "harness/support/statistics.hpp"

namespace isograd::judge {
namespace {

struct Lateness {
  double used = INFINITY;
  double seconds = 0;
  double usual = 0;
  bool of_host = false;
};

/// Whether a GPU had next to nothing left to do when its host had queued the whole step.
bool waits_for_host(const trace::Manifest& manifest) {
  constexpr double last_kernels = 1e-3;
  return manifest.timing && manifest.timing->queued_seconds.value_or(INFINITY) < last_kernels;
}

/// How late a rank is against the ranks that do the same work, or without such ranks against the other stages.
Lateness lateness(const Workshare& share, const Manifests& manifests, int rank) {
  const bool has_peers = std::ranges::count(share.stages, share.stages[rank]) > 1;
  if (!has_peers && share.stage_flops.empty()) return {0};
  // Where queueing kernels takes longer than running them, the slowest host's GPU waits for each kernel, and that
  // counts as its work. The others wait in collectives instead, and then run a full queue at once. Their GPUs' time
  // alone would make a host that is 1% slower look several times slower.
  const bool of_host = waits_for_host(manifests[rank]);
  const auto seconds = [&](const trace::Manifest& m) {
    const trace::Timing timing = m.timing.value_or(trace::Timing{});
    return std::max(timing.work_seconds(share.by_cpu_time), of_host ? timing.cpu_seconds : 0);
  };
  const auto work = [&](const trace::Manifest& m) {
    return static_cast<double>(m.tokens) * (has_peers ? 1 : share.stage_flops[share.stages[m.rank]]);
  };
  const trace::Manifest& own = manifests[rank];
  std::vector<double> usual;
  for (const trace::Manifest& other : manifests) {
    if (other.rank == rank || other.tokens == 0) continue;
    if (has_peers && share.stages[other.rank] != share.stages[rank]) continue;
    // More work excuses more time, but less work need not take less: small kernels cost the same.
    usual.push_back(seconds(other) * std::max(1.0, work(own) / work(other)));
  }
  if (usual.empty() || own.tokens == 0) return {0};
  const double typical = median(usual);
  constexpr double scheduler_noise = 2e-3;
  const double allowed = std::max(typical * (has_peers ? 1 : 2), scheduler_noise);
  return {std::max(0.0, seconds(own) - typical) / allowed, seconds(own), typical,
          of_host && own.timing && own.timing->cpu_seconds > seconds(own) / 2};
}

}  // namespace

void check_balance(const std::vector<Manifests>& steps, const Workshare& work, Ledger& ledger) {
  std::vector<Lateness> least(work.stages.size());
  bool timed_by_all = true;
  for (const Manifests& manifests : steps) {
    for (int rank = 0; rank < std::ssize(least); ++rank) {
      const std::optional<trace::Timing>& timing = manifests[rank].timing;
      timed_by_all = timed_by_all && timing && !std::isnan(timing->wait_seconds);
      const Lateness now = lateness(work, manifests, rank);
      if (now.used < least[rank].used) least[rank] = now;
    }
  }
  if (least.size() == 1 || !timed_by_all) {
    ledger.note("balance", least.size() == 1 ? "there is one rank" : "the trace has no compute times");
    return;
  }
  Finding finding{.code = Code::Straggler, .message = {}, .warning = !work.gate};
  for (int rank = 0; rank < std::ssize(least); ++rank) {
    if (!ledger.score("balance", least[rank].used)) finding.ranks.push_back(rank);
  }
  if (finding.ranks.empty()) return;
  const Lateness worst = std::ranges::max(least, {}, &Lateness::used);
  finding.message = fmt::format(
      "{} computed late at every step: {} at best, where others need {} for as much work. All ranks wait for the "
      "slowest, so check {} and what else runs there.",
      numbered("rank", finding.ranks), format_seconds(worst.seconds), format_seconds(worst.usual),
      worst.of_host ? "its CPU, which queued kernels more slowly than its GPU ran them," : "its device");
  ledger.reject("balance", finding);
}

void check_balance(const Subject& subject, Ledger& ledger) {
  const Case& c = subject.c;
  // A shared GPU's clock also counts the other ranks' turns.
  Workshare work{{}, {}, subject.header.goes_by_cpu_time() || subject.header.shares_devices, c.gate_balance};
  const Mesh mesh(c.layout);
  for (int rank = 0; rank < c.layout.world_size(); ++rank) work.stages.push_back(mesh.index(rank, Axis::Pp));
  for (int stage = 0; stage < c.layout.pp; ++stage)
    work.stage_flops.push_back(stage_flops_per_token(c.workload, c.layout, stage));
  std::vector<Manifests> steps = subject.timed_steps();
  if (steps.empty()) {
    for (int step = c.resume_step; step < c.steps; ++step) {
      for (trace::Manifest& manifest : steps.emplace_back(subject.manifests(step))) manifest.pieces = {};
    }
  } else {
    steps.erase(steps.begin(), steps.begin() + c.warmup_steps);
  }
  check_balance(steps, work, ledger);
}

}  // namespace isograd::judge
