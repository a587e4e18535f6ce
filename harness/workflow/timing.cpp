#include "harness/workflow/timing.hpp"

#include <iostream>
#include <numeric>
#include <set>

#include "harness/bench/comparisons.hpp"
#include "harness/bench/perfetto.hpp"
#include "harness/bench/summary.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

using Entry = TimedCase;

void say(const std::string& stage) { std::cerr << stage << '\n'; }

/// The same workload on as many plain replicas, which is the limit once they do not communicate.
Case replicas_of(const Case& c) {
  Json config = c.engine->follows_plan ? subject_config(c) : portable_config(c);
  for (const char* key : {"resume_from", "resume_step"}) config.erase(key);
  config.update({{"layout", fmt::format("ddp={}", c.layout.world_size())}, {"world", c.layout.world_size()}});
  return resolve_case(config);
}

bool is_limit_of(const Entry& limit, const Entry& entry) {
  return limit.is_limit && limit.result.workload == entry.result.workload &&
         limit.c.world_size() == entry.c.layout.world_size();
}

/// One round gives no interval, and may be a sweep's trial.
bool has_result(const Entry& entry) { return !entry.is_limit && (!entry.is_sound() || entry.rounds.size() > 1); }

}  // namespace

Timing::Timing(Driver& driver, const PlacedSuite& placed, const BenchOptions& options, PowerLimits* limits)
    : driver_(driver),
      placed_(placed),
      options_(options),
      limits_(limits),
      entries_(placed.suite.cases.size()),
      rounds_(driver, options.seconds) {}

void Timing::add(size_t index, const CaseResult& judged) {
  Entry& entry = entries_[index] = {placed_.suite.cases[index], placed_.placements[index], judged};
  CaseResult& result = entry.result;
  if (!entry.c.script) result.reproduce = placed_.describe(index, "bench").reproduce + options_.given;
  if (judged.folder) result.folder = "gate/" + *judged.folder;
  Metrics& metrics = result.verdict.metrics;
  entry.step_estimate = metrics.step_seconds.value_or(StepSeconds{}).median;
  // The traced steps' traffic, for an engine that does not count it in timed ones.
  for (const RankResult& rank : judged.verdict.ranks) {
    if (rank.bytes_sent) entry.traced.emplace_back().traffic = {{}, rank.groups, *rank.bytes_sent};
  }
  // The gate's few timed steps are no benchmark.
  metrics = {.samples_per_step = metrics.samples_per_step, .gradient_error = metrics.gradient_error};
  metrics.explain_gaps("the case did not come through its gate and its timed rounds");
  if (!entry.is_sound()) driver_.publish(index, result);
}

bool Timing::is_settled(const Entry& entry) const {
  const std::optional<StepSeconds> step = step_seconds(seconds_of(entry.rounds));
  return entry.rounds.size() >= fewest_rounds && step && step->interval &&
         step->interval->back() <= step->median * (1 + options_.margin);
}

void Timing::time_until_settled(Entries entries) {
  const auto needs_more = [&](const Entry* entry) {
    double spent = 0;
    for (const std::vector<double>& round : seconds_of(entry->rounds))
      spent = std::accumulate(round.begin(), round.end(), spent);
    return entry->rounds.size() < fewest_rounds ||
           (!is_settled(*entry) && spent < options_.seconds && entry->rounds.size() < most_rounds);
  };
  for (int round = 1;; ++round) {
    std::erase_if(entries, [](const Entry* entry) { return !entry->is_sound(); });
    // Cases of one workload will be compared, so they are timed through the same rounds.
    std::set<std::string> open;
    for (const Entry* entry : entries) {
      if (needs_more(entry)) open.insert(entry->result.workload);
    }
    std::erase_if(entries, [&](const Entry* entry) { return !open.contains(entry->result.workload); });
    if (entries.empty()) return;
    say(fmt::format("round {}: {}", round, count_of(std::ssize(entries), "case")));
    rounds_.time(entries);
  }
}

void Timing::sweep(Entry& entry) {
  PowerSweep sweep{options_.power_goal.kind, 0, {}};
  for (const double watts : limits_->to_try()) {
    say(fmt::format("{} at {:g} W", printable(entry.c.id), watts));
    limits_->set(watts);
    rounds_.time({&entry});
    if (!entry.is_sound()) break;
    const Metrics metrics = figures_of(entry, std::exchange(entry.rounds, {}), {}).metrics;
    sweep.points.push_back({watts, entry.step_estimate, metrics.energy_joules});
  }
  if (entry.is_sound()) {
    const auto gpus = static_cast<double>(placed_.machine.gpus_of(entry.placement, entry.c.layout.world_size()).size());
    sweep.chosen_watts = choose_power_limit(sweep.points, options_.power_goal, limits_->most_watts() * gpus);
    limits_->set(sweep.chosen_watts);
    bench_of(entry.result).power = sweep;
    time_until_settled({&entry});
  }
  limits_->set(std::nullopt);
}

void Timing::add_limits() {
  for (size_t i = 0, count = entries_.size(); i < count; ++i) {
    const auto known = [&](const Entry& other) { return is_limit_of(other, entries_[i]); };
    const Case& c = entries_[i].c;
    if (!entries_[i].is_sound() || c.script || c.workload.batch < c.world_size() ||
        std::ranges::any_of(entries_, known))
      continue;
    const Case replicas = replicas_of(c);
    Placement placement = entries_[i].placement;
    if (placement.backend != "nccl") placement.backend = replicas.engine->cpu_backend;
    if (placed_.machine.obstacle(replicas, placement)) continue;
    Entry limit{replicas, placement, describe_case(replicas), {}, entries_[i].step_estimate, {}, true};
    limit.result.verdict.status = Status::Pass;
    entries_.push_back(std::move(limit));
  }
}

std::optional<double> Timing::peak_flops(const Entry& entry) {
  if (options_.peak_tflops > 0) return options_.peak_tflops * 1e12;
  const auto [known, is_new] = peaks_.try_emplace(entry.c.workload.precision);
  if (!is_new || driver_.report().stopped()) return known->second;
  const Case single = resolve_case({{"precision", entry.c.config.at("precision")}});
  Entry probe{single, placed_.machine.place({entry.placement.device, "mpi"}, single), describe_case(single)};
  rounds_.perform({&probe}, Mode::PeakFlops,
                  [&, &peak = known->second](Entry&, const Case&, const fs::path&, const CaseEnding& ending) {
                    peak = ending.result.get<double>();
                  });
  return known->second;
}

void Timing::add_figures(Entry& entry) {
  entry.result.verdict = figures_of(entry, entry.rounds, entry.result.verdict);
  Metrics& metrics = entry.result.verdict.metrics;
  BenchResult& bench = bench_of(entry.result);
  bench.rounds = static_cast<int>(entry.rounds.size());
  bench.settled = is_settled(entry);
  if (entry.c.script) return;
  bench.flops_per_token = Architecture(entry.c.workload.model).flops_per_token(entry.c.workload.seq_len);
  bench.peak_flops = peak_flops(entry);
  const double speed = metrics.tokens_per_second.value_or(0);
  metrics.unmeasured["mfu"] =
      bench.peak_flops ? "ranks shared cores or GPUs" : "the device's peak could not be measured";
  if (bench.peak_flops) bench.peak_source = options_.peak_tflops > 0 ? "given" : "measured";
  if (bench.peak_flops && !entry.result.oversubscribed) {
    metrics.mfu = speed * bench.flops_per_token / (*bench.peak_flops * entry.c.layout.world_size());
    metrics.unmeasured.erase("mfu");
  }
  metrics.unmeasured["share_of_limit"] =
      options_.limit ? "plain replicas of this workload could not be timed" : "it was not asked for (--limit)";
  for (const Entry& limit : entries_) {
    const std::optional<StepSeconds> step =
        is_limit_of(limit, entry) && limit.is_sound() ? step_seconds(seconds_of(limit.rounds)) : std::nullopt;
    if (!step || !metrics.step_seconds) continue;
    metrics.share_of_limit = step->median / metrics.step_seconds->median;
    metrics.unmeasured.erase("share_of_limit");
  }
}

void Timing::add_timelines(const Entries& entries) {
  say("recording timelines");
  rounds_.perform(entries, Mode::Timeline, [&](Entry& entry, const Case& c, const fs::path& trace, const CaseEnding&) {
    std::vector<std::vector<Slice>> ranks;
    const std::vector<double> offsets = Round(trace, c).telemetry.clock_offsets;
    for (int rank = 0; rank < c.layout.world_size(); ++rank) {
      const double offset = offsets.empty() ? 0 : offsets.at(rank);
      for (Slice& slice : ranks.emplace_back(decode<std::vector<Slice>>(read_json(slices_path(trace, rank))))) {
        slice.start += offset;
        slice.end += offset;
      }
    }
    const fs::path path = fs::path("timelines") / (case_folder(c.id).filename().string() + ".json");
    fs::create_directories(driver_.out() / path.parent_path());
    write_json(driver_.out() / path, perfetto_timeline(ranks));
    bench_of(entry.result).timeline = path;
  });
}

void Timing::add_collectives(const Entries& entries) {
  say("timing the collectives");
  rounds_.perform(entries, Mode::Collectives, [](Entry& entry, const Case&, const fs::path&, const CaseEnding& ending) {
    const auto& rows = bench_of(entry.result).collectives = decode<std::vector<CollectiveResult>>(ending.result);
    const auto wrong = std::ranges::find_if(rows, [](const CollectiveResult& row) { return !row.wrong_ranks.empty(); });
    const bool right = wrong == rows.end();
    entry.result.verdict.checks.push_back({.name = "collectives",
                                           .status = right ? CheckStatus::Pass : CheckStatus::Fail,
                                           .tolerance_used = right ? std::optional(0.0) : std::nullopt,
                                           .note = right ? "" : "the check is exact"});
    if (right) return;
    lose(entry, finding_of({Code::CollectiveCorrupt, {}, wrong->wrong_ranks},
                           "{} of {} bytes along {} gave a wrong result on {}. Its sums are exact, so suspect that "
                           "rank's memory, its link or the library.",
                           wrong->operation, wrong->bytes, wrong->axis, numbered("rank", wrong->wrong_ranks)));
  });
}

void Timing::measure() {
  const auto those = [&](auto wanted) {
    Entries chosen;
    for (Entry& entry : entries_) {
      if (wanted(entry)) chosen.push_back(&entry);
    }
    return chosen;
  };
  const auto is_measured = [](const Entry& entry) { return entry.is_sound() && !entry.is_limit; };
  for (Entry* entry : limits_ != nullptr ? those(is_measured) : Entries{}) sweep(*entry);
  time_until_settled(those([](const Entry& entry) { return entry.rounds.empty(); }));
  for (Entry* entry : those(is_measured)) add_figures(*entry);
  if (options_.timeline)
    add_timelines(those([&](const Entry& entry) { return is_measured(entry) && !entry.c.script; }));
  // Also after a failed gate, whose cause they may show.
  if (options_.collectives) {
    add_collectives(those([](const Entry& entry) {
      return !entry.is_limit && entry.c.engine->follows_plan && entry.c.layout.world_size() > 1 &&
             entry.c.world_size() == entry.c.layout.world_size() &&
             (entry.is_sound() || entry.result.verdict.status == Status::Fail);
    }));
  }
}

void Timing::publish() {
  std::vector<CaseResult*> results;
  for (Entry& entry : entries_) {
    if (has_result(entry)) results.push_back(&entry.result);
  }
  add_scaling(results);
  for (size_t i = 0; i < entries_.size(); ++i) {
    if (has_result(entries_[i])) driver_.publish(i, entries_[i].result);
  }
}

void Timing::run() {
  if (options_.limit) add_limits();
  try {
    measure();
  } catch (const std::runtime_error& error) {
    driver_.report().stop(error);
    for (Entry& entry : entries_) {
      if (!has_result(entry) || !entry.is_sound()) continue;
      add_figures(entry);
      lose(entry, finding_of({Code::Interrupted},
                             "the bench stopped early ({}), so these are the figures of its first {} rounds.",
                             ReportFile::reason_for(error), entry.rounds.size()));
    }
  }
  publish();
}

}  // namespace isograd
