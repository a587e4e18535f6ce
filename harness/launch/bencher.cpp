#include "harness/launch/bencher.hpp"

#include <cmath>
#include <numeric>
#include <set>

#include "harness/bench/comparisons.hpp"
#include "harness/bench/perfetto.hpp"
#include "harness/bench/summary.hpp"
#include "harness/launch/runner.hpp"
#include "harness/support/error.hpp"
#include "harness/support/statistics.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

using Entry = Bencher::Entry;

/// Fewer rounds give an interval too wide to mean much.
constexpr size_t fewest_rounds = 3;
constexpr size_t most_rounds = 10;

Case with_keys(const Case& c, const Json& keys) {
  Json config = c.config;
  config.update(keys);
  return resolve_case(config);
}

/// The same workload on as many plain replicas, which is the limit once they do not communicate.
Case replicas_of(const Case& c) {
  Json config = subject_config(c);
  for (const char* key : {"compile", "compiled_autograd", "resume_from", "resume_step"}) config.erase(key);
  config.update(
      {{"engine", "native"}, {"layout", cat("ddp=", c.layout.world_size())}, {"world", c.layout.world_size()}});
  return resolve_case(config);
}

bool is_limit_of(const Entry& limit, const Entry& entry) {
  return limit.silent && limit.result.workload == entry.result.workload &&
         limit.c.world_size() == entry.c.layout.world_size();
}

Verdict figures_of(const Entry& entry, const std::vector<Round>& rounds, Verdict verdict) {
  const bool on_cpu = entry.placement.device == "cpu";
  summarise({entry.c, entry.c.is_native(), on_cpu, on_cpu && entry.placement.shares_cores, rounds, entry.traced},
            verdict);
  return verdict;
}

std::vector<std::vector<double>> seconds_of(const Entry& entry) {
  std::vector<std::vector<double>> seconds;
  for (const Round& round : entry.rounds) seconds.push_back(round.seconds());
  return seconds;
}

void lose(Entry& entry, Status status, Finding finding) {
  Verdict verdict = entry.result.verdict;
  verdict.status = status;
  verdict.findings.insert(verdict.findings.begin(), std::move(finding));
  entry.result.conclude(std::move(verdict));
}

/// A loss of NaN would be timed as fast as any other.
bool has_finite_losses(const Round& round) {
  return std::ranges::all_of(round.steps.back(),
                             [](const trace::Manifest& manifest) { return std::isfinite(manifest.loss_sum); });
}

}  // namespace

Bencher::Bencher(const Programs& programs, const Machine& machine, BenchOptions options, fs::path out,
                 PowerLimits* limits, Listener listener)
    : programs_(programs),
      machine_(machine),
      options_(std::move(options)),
      out_(std::move(out)),
      limits_(limits),
      listener_(std::move(listener)),
      scratch_(out_),
      has_counters_(Sampler().has_source()) {}

Case Bencher::procedure(const Entry& entry, Duty duty) const {
  // Short rounds alternate finely, but a device's counters need seconds of steady work.
  const double counted = has_counters_ ? std::min(3.0, options_.seconds / fewest_rounds) : 0;
  const double seconds = std::max(options_.seconds / most_rounds, counted);
  const double wanted = entry.step_estimate > 0 ? std::ceil(seconds / entry.step_estimate) : 0;
  const int steps = duty == Duty::Timeline ? 2 : static_cast<int>(std::clamp(wanted, 3.0, 2000.0));
  // DDP rebuilds its buckets in the second step.
  return with_keys(entry.c, {{"warmup_steps", std::max(entry.c.warmup_steps, 2)}, {"timed_steps", steps}});
}

void Bencher::perform(const Entries& entries, Duty duty, const Take& take) {
  std::map<std::pair<std::string, int>, std::deque<Entry*>> batches;
  for (Entry* entry : entries) batches[{entry->c.engine, entry->c.world_size()}].push_back(entry);
  for (auto& [key, batch] : batches) {
    while (!batch.empty()) {
      std::deque<Case> cases;
      std::vector<JobLaunch::Item> items;
      for (const Entry* entry : batch) {
        const Case& c = cases.emplace_back(procedure(*entry, duty));
        items.push_back({&c,
                         {scratch_.path() / cat("pass-", launches_, '-', items.size()), c.config,
                          entry->silent ? Duty::Silent : duty}});
      }
      ++launches_;
      const auto on_done = [&, &batch = batch](size_t index, const CaseEnding& ending) {
        if (ending.unsupported) lose(*batch.front(), Status::Unsupported, {"unsupported", *ending.unsupported + "."});
        if (!ending.unsupported) take(*batch.front(), cases[index], items[index].job.trace, ending);
        fs::remove_all(items[index].job.trace);
        batch.pop_front();
      };
      JobLaunch launch(programs_, machine_, batch.front()->placement, items, scratch_.path(), /*pinned=*/true);
      // Seldom, since this process has no core of its own.
      const std::optional<Finding> trouble = launch.follow({on_done, [] { return !interruption(); }}, 0.1);
      if (const std::optional<std::string> signal = interruption()) fail("interrupted by ", *signal);
      if (!trouble) continue;
      Entry& lost = *batch.front();
      lose(lost, Status::Error, *trouble);
      launch.ranks().keep_logs(out_ / lost.result.folder.emplace(case_folder(lost.c.id)));
      batch.pop_front();
    }
  }
}

void Bencher::time_round(const Entries& entries) {
  perform(entries, Duty::Time, [](Entry& entry, const Case& c, const fs::path& trace, const CaseEnding& ending) {
    const Round& round = entry.rounds.emplace_back(trace, c);
    entry.step_estimate = median(round.seconds());
    entry.result.seconds += ending.seconds;
    if (!entry.silent && !has_finite_losses(round))
      lose(entry, Status::Fail,
           {"non-finite", cat("the loss is not finite after ", c.warmup_steps + c.timed_steps,
                              " timed steps, so their times mean nothing. Lower lr.")});
  });
}

bool Bencher::is_settled(const Entry& entry) const {
  const std::optional<StepSeconds> step = step_seconds(seconds_of(entry));
  return entry.rounds.size() >= fewest_rounds && step && step->interval &&
         step->interval->back() <= step->median * (1 + options_.margin);
}

void Bencher::time_until_settled(Entries entries) {
  const auto needs_more = [&](const Entry* entry) {
    double spent = 0;
    for (const std::vector<double>& round : seconds_of(*entry))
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
    listener_.on_stage(cat("round ", round, ": ", count_of(std::ssize(entries), "case")));
    time_round(entries);
  }
}

void Bencher::sweep(Entry& entry) {
  PowerSweep sweep{options_.power_goal.kind, 0, {}};
  for (const double watts : options_.power_limits) {
    listener_.on_stage(cat(printable(entry.c.id), " at ", watts, " W"));
    limits_->set(watts);
    time_round({&entry});
    if (!entry.is_sound()) break;
    const Metrics metrics = figures_of(entry, std::exchange(entry.rounds, {}), {}).metrics;
    sweep.points.push_back({watts, entry.step_estimate, metrics.energy_joules});
  }
  if (entry.is_sound()) {
    const auto gpus = static_cast<double>(machine_.gpus_of(entry.placement, entry.c.layout.world_size()).size());
    sweep.chosen_watts = choose_power_limit(sweep.points, options_.power_goal, limits_->most_watts() * gpus);
    limits_->set(sweep.chosen_watts);
    bench_of(entry.result).power = sweep;
    time_until_settled({&entry});
  }
  limits_->set(std::nullopt);
}

void Bencher::add_limits(std::vector<Entry>& entries) const {
  for (size_t i = 0, count = entries.size(); i < count; ++i) {
    const auto known = [&](const Entry& other) { return is_limit_of(other, entries[i]); };
    const Case& c = entries[i].c;
    if (!entries[i].is_sound() || c.workload.batch < c.world_size() || std::ranges::any_of(entries, known)) continue;
    const Case replicas = replicas_of(c);
    Placement placement = entries[i].placement;
    if (placement.backend == "gloo") placement.backend = "mpi";
    if (machine_.obstacle(replicas, placement)) continue;
    Entry limit{replicas, placement, describe_case(replicas), {}, entries[i].step_estimate, {}, true};
    limit.result.verdict.status = Status::Pass;
    entries.push_back(std::move(limit));
  }
}

std::optional<double> Bencher::peak_flops(const Entry& entry) {
  if (options_.peak_tflops > 0) return options_.peak_tflops * 1e12;
  const auto [known, is_new] = peaks_.try_emplace(entry.c.workload.precision);
  if (!is_new || interruption()) return known->second;
  const Case single = resolve_case({{"precision", entry.c.config.at("precision")}});
  Entry probe{single, machine_.place({entry.placement.device, "mpi"}, single), describe_case(single)};
  perform({&probe}, Duty::Peak,
          [&, &peak = known->second](Entry&, const Case&, const fs::path&, const CaseEnding& ending) {
            peak = ending.result.get<double>();
          });
  return known->second;
}

void Bencher::add_figures(Entry& entry, const std::vector<Entry>& all) {
  entry.result.verdict = figures_of(entry, entry.rounds, entry.result.verdict);
  Metrics& metrics = entry.result.verdict.metrics;
  BenchResult& bench = bench_of(entry.result);
  bench.rounds = static_cast<int>(entry.rounds.size());
  bench.settled = is_settled(entry);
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
  for (const Entry& limit : all) {
    const std::optional<StepSeconds> step =
        is_limit_of(limit, entry) && limit.is_sound() ? step_seconds(seconds_of(limit)) : std::nullopt;
    if (!step || !metrics.step_seconds) continue;
    metrics.share_of_limit = step->median / metrics.step_seconds->median;
    metrics.unmeasured.erase("share_of_limit");
  }
}

void Bencher::add_timelines(const Entries& entries) {
  listener_.on_stage("recording timelines");
  perform(entries, Duty::Timeline, [&](Entry& entry, const Case& c, const fs::path& trace, const CaseEnding&) {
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
    fs::create_directories(out_ / path.parent_path());
    write_json(out_ / path, perfetto_timeline(ranks));
    bench_of(entry.result).timeline = path;
  });
}

void Bencher::add_collectives(const Entries& entries) {
  listener_.on_stage("timing the collectives");
  perform(entries, Duty::Collectives, [](Entry& entry, const Case&, const fs::path&, const CaseEnding& ending) {
    const auto& rows = bench_of(entry.result).collectives = decode<std::vector<CollectiveResult>>(ending.result);
    const auto wrong = std::ranges::find_if(rows, [](const CollectiveResult& row) { return !row.wrong_ranks.empty(); });
    const bool right = wrong == rows.end();
    entry.result.verdict.checks.push_back({.name = "collectives",
                                           .status = right ? CheckStatus::Pass : CheckStatus::Fail,
                                           .tolerance_used = right ? std::optional(0.0) : std::nullopt,
                                           .note = right ? "" : "the check is exact"});
    if (right) return;
    lose(entry, Status::Fail,
         {"collective-corrupt",
          cat(wrong->operation, " of ", wrong->bytes, " bytes along ", wrong->axis, " gave a wrong result on ",
              numbered("rank", wrong->wrong_ranks),
              ". Its sums are exact, so suspect that rank's memory, its link or the library."),
          wrong->wrong_ranks});
  });
}

void Bencher::measure(std::vector<Entry>& entries) {
  const auto those = [&](auto wanted) {
    Entries chosen;
    for (Entry& entry : entries) {
      if (wanted(entry)) chosen.push_back(&entry);
    }
    return chosen;
  };
  const auto is_measured = [](const Entry& entry) { return entry.is_sound() && !entry.silent; };
  for (Entry* entry : limits_ != nullptr ? those(is_measured) : Entries{}) sweep(*entry);
  time_until_settled(those([](const Entry& entry) { return entry.rounds.empty(); }));
  for (Entry* entry : those(is_measured)) add_figures(*entry, entries);
  if (options_.timeline) add_timelines(those(is_measured));
  // Also after a failed gate, whose cause they may show.
  if (options_.collectives) {
    add_collectives(those([](const Entry& entry) {
      return !entry.silent && entry.c.is_native() && entry.c.layout.world_size() > 1 &&
             entry.c.world_size() == entry.c.layout.world_size() &&
             (entry.is_sound() || entry.result.verdict.status == Status::Fail);
    }));
  }
}

void Bencher::run(std::vector<Entry> entries) {
  if (options_.limit) add_limits(entries);
  // One round gives no interval, and may be a sweep's trial.
  const auto has_result = [](const Entry& entry) {
    return !entry.silent && (!entry.is_sound() || entry.rounds.size() > 1);
  };
  const auto publish = [&] {
    std::vector<CaseResult*> results;
    for (Entry& entry : entries) {
      if (has_result(entry)) results.push_back(&entry.result);
    }
    add_scaling(results);
    for (size_t i = 0; i < entries.size(); ++i) {
      if (has_result(entries[i])) listener_.on_result(i, entries[i].result);
    }
  };
  try {
    measure(entries);
  } catch (const std::runtime_error& error) {
    if (!interruption()) throw;
    for (Entry& entry : entries) {
      if (!has_result(entry) || !entry.is_sound()) continue;
      add_figures(entry, entries);
      lose(entry, Status::Error,
           {"interrupted", cat("the bench was ", error.what(), ", so these are the figures of its first ",
                               entry.rounds.size(), " rounds.")});
    }
    publish();
    throw;
  }
  publish();
}

}  // namespace isograd
