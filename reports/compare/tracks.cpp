// Each figure over all nights, with its steps.

#include <cmath>

#include "reports/compare/gate.hpp"
#include "reports/compare/origins.hpp"

namespace isograd {
namespace {

/// `readings` have a night's index for their time.
Track track_of(const Gauge& gauge, std::vector<std::optional<double>> values, Readings readings,
               const Standard& standard) {
  Track track{std::string(gauge.name), std::move(values)};
  for (std::optional<double>& value : track.values) {
    if (value) value = std::stod(significant(*value, 4));
  }
  if (readings.empty()) return track;
  track.steps = Baseline(readings, readings.back().assumed, standard).steps();
  for (Track::Step& step : track.steps) step.night = static_cast<int>(readings[step.night].time);
  return track;
}

/// Also adds the case's speed on each night, against its level, to `speeds`.
void add_case_tracks(const Origins::Row& row, const Comparison& comparison, ComparedCase& compared,
                     std::vector<std::vector<Reading>>& speeds) {
  const std::string workload = compared.runs.back().value_or(compared.baseline.value_or(Figures{})).workload;
  for (const Gauge& gauge : std::span(gauges).first(3)) {
    const std::optional<double> level = compared.baseline.value_or(Figures{}).*gauge.figure;
    std::vector<std::optional<double>> values(speeds.size());
    std::vector<Reading> readings;
    for (size_t index = 0; index < row.size(); ++index) {
      if (row[index] == nullptr || row[index]->figures.workload != workload) continue;
      const std::optional<double>& value = values[index] = row[index]->figures.*gauge.figure;
      if (!value || (gauge.is_timed && comparison.nights[index].loaded)) continue;
      Reading& reading = readings.emplace_back(gauge.is_timed ? row[index]->noise : Reading{});
      reading.value = std::log(*value / level.value_or(1));
      reading.time = static_cast<int64_t>(index);
      if (&gauge == &speed_gauge && level) speeds[index].push_back(reading);
    }
    if (std::ranges::any_of(values, [](const auto& value) { return value.has_value(); }))
      compared.history.push_back(
          track_of(gauge, std::move(values), readings, {comparison.threshold, speeds.size(), gauge.more_is_better}));
  }
}

}  // namespace

void add_tracks(const History& history, Comparison& comparison) {
  const Origins origins(history);
  const std::vector<const Night*>& nights = origins.nights();
  if (nights.size() < 3) return;
  for (size_t index = 0; index < nights.size(); ++index) {
    const Night& night = *nights[index];
    comparison.nights.push_back({night.started, night.source, night.summary.is_loaded(),
                                 environment_changes(nights[std::max<size_t>(index, 1) - 1]->facts, night.facts)});
  }
  std::vector<std::vector<Reading>> speeds(nights.size());  // Against each case's level.
  for (ComparedCase& compared : comparison.cases) {
    add_case_tracks(origins.row(compared.id), comparison, compared, speeds);
  }
  if (!comparison.speed) return;
  std::vector<std::optional<double>> values(nights.size());
  std::vector<Reading> readings;
  for (size_t index = 0; index < nights.size(); ++index) {
    if (!speeds[index].empty()) values[index] = std::exp(readings.emplace_back(mean_reading(speeds[index])).value);
  }
  comparison.history = {
      track_of(speed_gauge, std::move(values), readings, {comparison.threshold, nights.size(), true})};
}

}  // namespace isograd
