#include "harness/bench/round.hpp"

namespace isograd {

Round::Round(const fs::path& trace) {
  try {
    if (fs::exists(telemetry_path(trace))) telemetry = decode<Telemetry>(read_json(telemetry_path(trace)));
  } catch (const std::exception& error) {
    throw trace::Damaged("timed/telemetry.json is malformed: {}", printable(error.what()));
  }
}

Round::Round(const fs::path& trace, const Case& c) : Round(trace) {
  trace::require_no_more(telemetry_path(trace).parent_path(), "rank", c.layout.world_size());
  warmup.resize(c.warmup_steps);
  steps.resize(c.timed_steps);
  for (int rank = 0; rank < c.layout.world_size(); ++rank) {
    trace::TimedPass pass = trace::read_timed_pass(trace, rank);
    const size_t count = warmup.size() + steps.size();
    if (pass.steps.size() != count)
      throw trace::Damaged("rank {}'s timed pass has {}, not {}", rank, count_of(std::ssize(pass.steps), "step"),
                           count);
    for (size_t step = 0; step < count; ++step) {
      if (pass.steps[step].rank != rank) throw trace::Damaged("rank {}'s timed pass has a step of another rank", rank);
      (step < warmup.size() ? warmup[step] : steps[step - warmup.size()]).push_back(std::move(pass.steps[step]));
    }
    own_utilisation.push_back(pass.gpu_utilisation);
  }
}

Round::Round(const fs::path& trace, int ranks) : Round(trace) {
  for (int rank = 0; rank < ranks; ++rank) {
    trace::TimedPass pass;
    if (fs::exists(trace::timed_path(trace, rank))) pass = trace::read_timed_pass(trace, rank);
    steps.resize(rank == 0 ? pass.steps.size() : std::min(steps.size(), pass.steps.size()));
    for (size_t step = 0; step < steps.size(); ++step) steps[step].push_back(std::move(pass.steps[step]));
    own_utilisation.emplace_back();
  }
}

std::vector<double> Round::seconds() const {
  std::vector<double> all;
  for (const Manifests& manifests : steps) {
    if (!(all.emplace_back(slowest(manifests)) > 0)) return {};
  }
  return all;
}

std::vector<std::vector<double>> seconds_of(const std::vector<Round>& rounds) {
  std::vector<std::vector<double>> seconds;
  for (const Round& round : rounds) seconds.push_back(round.seconds());
  return seconds;
}

double slowest(const Manifests& manifests) {
  double seconds = 0;
  for (const trace::Manifest& manifest : manifests)
    seconds = std::max(seconds, manifest.timing.value_or(trace::Timing{}).step_seconds);
  return seconds;
}

}  // namespace isograd
