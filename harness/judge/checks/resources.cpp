// The checks of what the ranks used: participation, memory and traffic.

#include <cmath>
#include <set>

#include "harness/judge/checks/checks.hpp"
#include "harness/plan/cost.hpp"

namespace isograd::judge {
namespace {

std::optional<Finding> find_idle(const Subject& subject, const Manifests& manifests, int step) {
  const int64_t most = std::ranges::max(manifests, {}, &trace::Manifest::tokens).tokens;
  std::vector<int> idle;
  std::set<int> idle_replicas;
  int64_t done = 0;
  const Mesh mesh(subject.c.layout_at(step));
  for (const trace::Manifest& manifest : manifests) {
    // Sound shares differ by one row, so by a factor of two at most.
    const bool little = 4 * manifest.tokens <= most;
    if (!little && !manifest.pieces.empty() && !(manifest.timing && manifest.timing->compute_seconds() <= 0)) continue;
    idle.push_back(manifest.rank);
    idle_replicas.insert(mesh.part(manifest.rank, Splits::Rows));
    done = std::max(done, manifest.tokens);
  }
  if (idle.empty()) return std::nullopt;
  const Layout& layout = subject.c.layout_at(step);
  const bool whole_replicas = std::ssize(idle) == std::ssize(idle_replicas) * layout.of_one_replica().world_size() &&
                              idle.size() < manifests.size();
  std::string message = fmt::format(
      "{} of {} did not do their share at step {}: {} tokens, against {} on the busiest rank.", numbered("rank", idle),
      manifests.size(), step, done == 0 ? "no" : fmt::format("at most {}", done), most);
  if (whole_replicas) {
    message +=
        fmt::format(" They are exactly {} of {}, so the data-parallel setting probably has no effect.",
                    numbered("data-parallel replica", {idle_replicas.begin(), idle_replicas.end()}), layout.dp());
  }
  return Finding{Code::IdleRanks, message, idle, {}, step};
}

/// Follows one rank's live bytes from step to step.
struct Growth {
  void add(int64_t bytes) {
    if (steps > 0 && bytes > last) ++rises;
    if (steps <= 1) settled = bytes;
    last = bytes;
    ++steps;
  }

  /// One rise can be a buffer that is made on first use.
  bool leaks() const { return rises >= 2 && last > settled; }

  int steps = 0;
  int rises = 0;
  int64_t settled = 0;  ///< After the second step.
  int64_t last = 0;
};

/// Calls `visit(step, manifests)` for the timed pass's steps, or for the traced steps from `first` on.
template <class Visit>
void for_each_step(const Subject& subject, bool timed, int first, Visit visit) {
  if (timed) {
    const std::vector<Manifests> steps = subject.timed_steps();
    for (int step = first; step < std::ssize(steps); ++step) visit(step, steps[step]);
  } else {
    for (int step = first; step < subject.c.steps; ++step) visit(step, subject.manifests(step));
  }
}

/// Where the experts' payloads add up to the plan's, the routing has only moved them from rank to rank.
void allow_for_routing(const Manifests& manifests, std::vector<Payloads>& planned) {
  const std::string key = fmt::format("{}/all_to_all", expert_key);
  std::vector<Payloads> routed = planned;
  int64_t excess = 0;
  for (const trace::Manifest& manifest : manifests) {
    if (!planned[manifest.rank].contains(key)) continue;
    routed[manifest.rank][key] = manifest.traffic.value_or(trace::Traffic{}).payloads[key];
    excess += routed[manifest.rank][key] - planned[manifest.rank][key];
  }
  if (excess == 0) planned = routed;
}

std::optional<Finding> compare_traffic(const Manifests& manifests, std::vector<Payloads> planned, int step) {
  allow_for_routing(manifests, planned);
  std::optional<Finding> finding;
  for (const trace::Manifest& manifest : manifests) {
    Payloads counted = manifest.traffic.value_or(trace::Traffic{}).payloads;
    Payloads expected = planned[manifest.rank];
    if (counted == expected) continue;
    for (const auto& [key, bytes] : counted) expected.try_emplace(key, 0);
    const auto wrong =
        std::ranges::find_if(expected, [&](const auto& entry) { return counted[entry.first] != entry.second; });
    if (wrong == expected.end()) continue;
    if (!finding) {
      const auto& [key, bytes] = *wrong;
      const int passes = static_cast<int>(manifest.rows.size());
      const bool each_pass = passes > 1 && counted[key] == bytes * passes;
      finding = finding_of({counted[key] > bytes ? Code::ExcessTraffic : Code::MissingTraffic, step},
                           "rank {} moved {} bytes in {} at step {}, where the layout needs {}.{}", manifest.rank,
                           counted[key], printable(key), step, bytes,
                           each_pass ? fmt::format(" That is {} times as much, the number of passes a step, "
                                                   "so it probably communicates after every pass.",
                                                   passes)
                                     : "");
    }
    finding->ranks.push_back(manifest.rank);
  }
  return finding;
}

}  // namespace

std::optional<Finding> find_shared_device(const Manifests& manifests, int step) {
  std::map<std::string, std::vector<int>> users;
  for (const trace::Manifest& manifest : manifests) {
    if (manifest.device_uuid) users[*manifest.device_uuid].push_back(manifest.rank);
  }
  for (const auto& [uuid, ranks] : users) {
    if (ranks.size() == 1) continue;
    return finding_of({Code::SharedDevice, step, ranks},
                      "{} all ran on {}, though sharing was not asked for. Check CUDA_VISIBLE_DEVICES and the "
                      "launcher's GPU binding.",
                      numbered("rank", ranks), quote(uuid));
  }
  return std::nullopt;
}

void check_participation(const Subject& subject, Ledger& ledger) {
  for (int step = 0; step < subject.c.steps; ++step) {
    const Manifests manifests = subject.manifests(step);
    std::optional<Finding> finding = find_idle(subject, manifests, step);
    if (!finding && !subject.header.shares_devices) finding = find_shared_device(manifests, step);
    if (finding) {
      ledger.reject("participation", *finding);
      return;
    }
  }
  ledger.score("participation", 0);
}

void check_memory(const Subject& subject, Ledger& ledger) {
  ledger.note("memory", "it needs each rank's live bytes over three steps of one layout");
  for (const bool timed : {false, true}) {
    std::vector<Growth> ranks(subject.c.layout.world_size());
    for_each_step(subject, timed, timed ? 0 : subject.c.resume_step, [&](int /*step*/, const Manifests& manifests) {
      for (const trace::Manifest& manifest : manifests) {
        if (manifest.memory) ranks[manifest.rank].add(manifest.memory->live_bytes);
      }
    });
    if (std::ranges::any_of(ranks, [](const Growth& growth) { return growth.steps < 3; })) continue;
    ledger.note("memory", "");
    std::vector<int> leaking;
    double fastest = 0;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      if (!ranks[rank].leaks()) continue;
      leaking.push_back(rank);
      fastest =
          std::max(fastest, static_cast<double>(ranks[rank].last - ranks[rank].settled) / (ranks[rank].steps - 2));
    }
    if (!leaking.empty()) {
      ledger.reject("memory", finding_of({Code::MemoryGrowth, {}, leaking},
                                         "live tensor memory grows from step to step on {}, by up to {} a step. "
                                         "Something keeps a tensor of each step.",
                                         numbered("rank", leaking), format_bytes(fastest)));
      return;
    }
    ledger.score("memory", 0);
  }
}

void check_traffic(const Subject& subject, Ledger& ledger) {
  // A wrong computation usually moves the wrong bytes too, which is no second finding.
  if (ledger.failed()) return;
  if (!subject.c.engine->follows_plan) {
    ledger.note("traffic", fmt::format("only the {} engine's payloads are planned", engines().front().name));
    return;
  }
  std::map<std::pair<const Layout*, bool>, std::vector<Payloads>> plans;
  const auto planned = [&](const Layout& layout, const Manifests& manifests) -> const std::vector<Payloads>& {
    const bool is_skipped = manifests.front().scaling.value_or(trace::Scaling{}).skipped;
    std::vector<Payloads>& ranks = plans[{&layout, is_skipped}];
    if (!ranks.empty()) return ranks;
    const Schedule schedule = make_schedule(layout);
    for (int rank = 0; rank < layout.world_size(); ++rank) {
      ranks.push_back(
          predict_traffic(subject.c.workload, plan_rank(subject.c.workload, layout, schedule, rank), is_skipped)
              .payloads);
    }
    return ranks;
  };
  for (const bool timed : {false, true}) {
    for_each_step(subject, timed, 0, [&](int step, const Manifests& manifests) {
      if (ledger.failed()) return;
      if (std::ranges::none_of(manifests,
                               [](const trace::Manifest& manifest) { return manifest.traffic.has_value(); })) {
        ledger.note("traffic", "the trace has no payload counts");
      } else if (const auto finding = compare_traffic(
                     manifests, planned(timed ? subject.c.layout : subject.c.layout_at(step), manifests), step)) {
        ledger.reject("traffic", *finding);
      } else {
        ledger.score("traffic", 0);
      }
    });
  }
}

}  // namespace isograd::judge
