#include "harness/workflow/rounds.hpp"

#include <cmath>
#include <iostream>
#include <ranges>

#include "harness/bench/summary.hpp"
#include "harness/support/statistics.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/sampler.hpp"
#include "harness/workflow/engine_job.hpp"
#include "harness/workflow/script_job.hpp"

namespace isograd {
namespace {

Case with_keys(const Case& c, const Json& keys) {
  Json config = c.config;
  config.update(keys);
  return resolve_case(config);
}

/// A loss of NaN would be timed as fast as any other.
bool has_finite_losses(const Round& round) {
  return std::ranges::all_of(round.steps.back(),
                             [](const trace::Manifest& manifest) { return std::isfinite(manifest.loss_sum); });
}

}  // namespace

Verdict figures_of(const TimedCase& entry, const std::vector<Round>& rounds, Verdict verdict) {
  if (entry.c.script) {
    summarise_script(rounds, entry.result.oversubscribed && entry.result.device == "cpu", verdict);
    return verdict;
  }
  const bool on_cpu = entry.placement.device == "cpu";
  summarise({entry.c, on_cpu, on_cpu && entry.placement.shares_cores, rounds, entry.traced}, verdict);
  return verdict;
}

void lose(TimedCase& entry, Finding finding) {
  Verdict verdict = entry.result.verdict;
  verdict.overrule(std::move(finding));
  entry.result.conclude(std::move(verdict));
}

Rounds::Rounds(Driver& driver, double seconds)
    : driver_(driver), seconds_(seconds), has_counters_(Sampler().has_source()) {}

int Rounds::steps_of_a_round(const TimedCase& entry) const {
  // Short rounds alternate finely, but a device's counters need seconds of steady work.
  const double counted = has_counters_ ? std::min(3.0, seconds_ / fewest_rounds) : 0;
  const double seconds = std::max(seconds_ / most_rounds, counted);
  const double wanted = entry.step_estimate > 0 ? std::ceil(seconds / entry.step_estimate) : 0;
  return static_cast<int>(std::clamp(wanted, 3.0, 2000.0));
}

Case Rounds::procedure(const TimedCase& entry, Mode mode) const {
  const int steps = mode == Mode::Timeline ? 2 : steps_of_a_round(entry);
  // DDP rebuilds its buckets in the second step.
  return with_keys(entry.c, {{"warmup_steps", std::max(entry.c.warmup_steps, 2)}, {"timed_steps", steps}});
}

void Rounds::perform(const TimedCases& entries, Mode mode, const Take& take) {
  std::map<LaunchKind, TimedCases> batches;
  for (TimedCase* entry : entries) batches[launch_kind(entry->c)].push_back(entry);
  for (const TimedCases& batch : std::views::values(batches)) {
    std::vector<EngineCase> cases;
    for (const TimedCase* entry : batch) {
      cases.push_back({procedure(*entry, mode), driver_.scratch() / fmt::format("pass-{}", passes_++),
                       entry->is_limit ? Mode::TimeWithoutCommunication : mode});
    }
    const auto on_end = [&](size_t index, const EngineOutcome& outcome) {
      outcome.trouble ? lose(*batch[index], *outcome.trouble)
                      : take(*batch[index], cases[index].c, cases[index].trace, outcome.ending);
      fs::remove_all(cases[index].trace);
    };
    run_on_engine(driver_, batch.front()->placement, cases, {on_end});
  }
}

void Rounds::time_command(TimedCase& entry, const Script& script) {
  // The first timed step is still warm-up.
  const int steps = steps_of_a_round(entry) + 1;
  const fs::path folder = driver_.scratch() / fmt::format("pass-{}", passes_++);
  const double started = seconds_now();
  try {
    Round round = ScriptJob(driver_, script, entry.result, folder, [](const std::string& stage) {
                    std::cerr << stage << '\n';
                  }).time(steps);
    if (round.steps.size() < 2)
      throw FindingError(
          {Code::NoStep, "the job ends before its third step, so there is none to time. Let it train for longer."});
    round.steps.erase(round.steps.begin());
    entry.step_estimate = median(entry.rounds.emplace_back(std::move(round)).seconds());
  } catch (const FindingError& error) {
    lose(entry, error.finding());
  }
  entry.result.seconds += seconds_now() - started;
  fs::remove_all(folder);
}

void Rounds::time(const TimedCases& entries) {
  TimedCases on_engines;
  for (TimedCase* entry : entries)
    entry->c.script ? time_command(*entry, *entry->c.script) : on_engines.push_back(entry);
  perform(on_engines, Mode::Time, [](TimedCase& entry, const Case& c, const fs::path& trace, const CaseEnding& ending) {
    const Round& round = entry.rounds.emplace_back(trace, c);
    entry.step_estimate = median(round.seconds());
    entry.result.seconds += ending.seconds;
    if (!entry.is_limit && !has_finite_losses(round))
      lose(entry, finding_of({Code::NonFinite},
                             "the loss is not finite after {} timed steps, so their times mean nothing. Lower lr.",
                             c.warmup_steps + c.timed_steps));
  });
}

}  // namespace isograd
