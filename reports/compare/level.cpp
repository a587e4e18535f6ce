#include "reports/compare/level.hpp"

#include <cmath>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

void insert_reading(Series& series, const Reading& reading) {
  if (reading.time < series.since) return;
  std::vector<Reading>& nights = series.nights;
  const auto same = std::ranges::equal_range(nights, reading.time, {}, &Reading::time);
  const auto copy = std::ranges::find(same, true, &Reading::is_recorded);
  if (copy == same.end()) {
    nights.insert(copy, reading);
  } else if (!reading.is_recorded) {
    *copy = reading;
  }
}

bool is_worse(const Measure& measure, const Series& series, double threshold) {
  const Readings oldest = Readings(series.nights).first(std::min(series.nights.size(), level_nights));
  const double change = std::expm1(measure.reading.value - median_of(oldest));
  return (gauge_of(measure.figure).more_is_better ? -change : change) > threshold;
}

Series* own_series(LevelCase& c, const std::string& figure, const Setup& setup) {
  const auto own =
      std::ranges::find_if(c.series, [&](const Series& s) { return s.figure == figure && s.setup == setup; });
  return own == c.series.end() ? nullptr : &*own;
}

/// Another machine or way of timing gets a series of its own, but only from a night that is no worse than the level.
void start_series(LevelCase& c, const Measure& measure, double threshold) {
  const Series* known = c.any(measure.figure);
  if (known != nullptr && measure.setup.standing() < known->setup.standing()) return;
  if (const Series* like = c.nearest(measure); like != nullptr && is_worse(measure, *like, threshold)) return;
  std::erase_if(c.series, [&](const Series& series) {
    return series.figure == measure.figure && series.setup.standing() < measure.setup.standing();
  });
  c.series.push_back({measure.figure, measure.setup, 0, {measure.reading}});
}

bool has_got_worse(const ComparedCase& compared, const std::string& figure) {
  std::optional<Change> change;
  if (const Gauge& gauge = gauge_of(figure); gauge.change != nullptr) change = compared.*gauge.change;
  for (const ComparedBandwidth& bandwidth : compared.bandwidths) {
    if (bandwidth.collective == figure) change = bandwidth.change;
  }
  return !change || change->trend == Change::Trend::Worse;
}

}  // namespace

void to_json(Json& json, const Reading& reading) {
  const auto brief = [](double value, int digits) { return std::stod(significant(value, digits)); };
  json = {reading.time, brief(std::exp(reading.value), 7), brief(std::sqrt(reading.measured), 2)};
}

void from_json(const Json& json, Reading& reading) {
  reading = {std::log(json.at(1).get<double>()), std::pow(json.at(2).get<double>(), 2), 0, json.at(0), true};
  if (!std::isfinite(reading.value + reading.measured)) fail("it has the reading {}", dump(json));
}

const Series* LevelCase::nearest(const Measure& measure) const {
  const Series* best = nullptr;
  const auto likeness = [&](const Series& s) {
    return std::pair(s.setup.hardware == measure.setup.hardware, s.setup.benched == measure.setup.benched);
  };
  for (const Series& s : series) {
    if (s.figure != measure.figure || s.setup.standing() != measure.setup.standing()) continue;
    if (best == nullptr || likeness(s) > likeness(*best)) best = &s;
  }
  return best;
}

const Series* LevelCase::any(std::string_view figure) const {
  const auto found = std::ranges::find(series, figure, &Series::figure);
  return found == series.end() ? nullptr : &*found;
}

void LevelCase::take_outcome(const Observed& c) {
  workload = c.figures.workload;
  result = c.figures.result;
  cause = c.cause;
  as_expected = c.as_expected;
}

Level Level::decode(const Json& json, const fs::path& path) {
  try {
    if (json.at("format") != level_format || json.at("version") != Level().version)
      fail("this isograd reads {} version {}", level_format, Level().version);
    auto level = isograd::decode<Level>(json);
    seconds_of(level.from);
    level.accepted_time();
    for (LevelCase& c : level.cases) {
      for (Series& series : c.series) {
        if (series.nights.empty()) fail("{} has a figure with no night", quote(c.id));
        std::ranges::stable_sort(series.nights, {}, &Reading::time);
      }
    }
    level.index();
    return level;
  } catch (const std::exception& error) {
    refuse("{} cannot be read as a level: {}. Restore it, or remove it and accept a run", quote(path.string()),
           printable(error.what()));
  }
}

void Level::trim(double threshold) {
  for (LevelCase& c : cases) {
    for (Series& series : c.series) {
      const Standard standard{threshold, cases.size(), gauge_of(series.figure).more_is_better};
      const Readings anchor = Baseline(series.nights, series.nights.back().assumed, standard).anchor();
      if (anchor.data() != series.nights.data()) series.since = anchor.front().time;
      series.nights = std::vector(anchor.begin(), anchor.end());
      for (Reading& night : series.nights) night.is_recorded = true;
    }
  }
}

std::string Level::text() const {
  Json head = encode(*this);
  Strings lines;
  for (const Json& c : head["cases"]) lines.push_back(dump(c));
  head.erase("cases");
  // A case a line, so that a record in git shows what an acceptance changed.
  const std::string text = dump(head, 1);
  return fmt::format("{},\n \"cases\": [\n  {}\n ]\n}}\n", text.substr(0, text.size() - 2), join(lines, ",\n  "));
}

void Level::merge(Level other) {
  const auto age = [](const Level& level) { return std::pair(level.accepted_time(), level.acceptances.size()); };
  if (age(other) > age(*this) || from.empty()) std::swap(*this, other);
  if (age(other) < age(*this) || other.from.empty()) return;
  from = std::min(from, other.from);
  if (capacity.is_less_than(other.capacity)) capacity = other.capacity;
  for (LevelCase& theirs : other.cases) {
    LevelCase& own = find(theirs.id) == nullptr ? add(theirs) : cases[places_.at(theirs.id)];
    if (theirs.as_expected && !own.as_expected) std::swap(own, theirs);
    if (theirs.workload != own.workload) continue;
    for (const Series& series : theirs.series) {
      Series* same = own_series(own, series.figure, series.setup);
      if (same == nullptr) same = &own.series.emplace_back(series);
      same->since = std::max(same->since, series.since);
      std::erase_if(same->nights, [&](const Reading& night) { return night.time < same->since; });
      for (const Reading& night : series.nights) insert_reading(*same, night);
    }
  }
}

void Level::absorb(const Night& night, double threshold) {
  const bool is_first = from.empty();
  has_nights_ = true;
  if (is_first || night.started < from) from = night.started;
  // What was accepted has had its say on the nights up to it.
  const bool is_news = night.time > accepted_time();
  if (is_news && capacity.is_less_than(night.capacity) && !night.capacity.is_less_than(capacity))
    capacity = night.capacity;
  for (const Observed& seen : night.cases) {
    const auto place = places_.find(seen.id);
    const bool is_known = place != places_.end();
    const bool settles = is_news && (seen.as_expected || is_first);
    if (is_known ? cases[place->second].workload != seen.figures.workload : !settles) continue;
    LevelCase& c = is_known ? cases[place->second] : add({seen.id});
    if (settles) c.take_outcome(seen);
    for (const Measure& measure : night.measures(seen)) {
      if (Series* series = own_series(c, measure.figure, measure.setup)) {
        insert_reading(*series, measure.reading);
      } else if (is_news) {
        start_series(c, measure, threshold);
      }
    }
  }
}

void Level::forget(const Night& night) {
  const bool is_accepted = night.time == accepted_time();
  for (LevelCase& c : cases) {
    for (Series& series : c.series) {
      if (is_accepted && series.nights.size() == 1) continue;
      std::erase_if(series.nights,
                    [&](const Reading& reading) { return reading.is_recorded && reading.time == night.time; });
    }
    std::erase_if(c.series, [](const Series& series) { return series.nights.empty(); });
  }
  const auto is_bare = [](const LevelCase& c) { return c.series.empty(); };
  if (!is_accepted && !has_nights_ && from == night.started && std::ranges::all_of(cases, is_bare)) *this = {};
}

void Level::accept(const Night& night, const Comparison& comparison, Acceptance acceptance) {
  if (from.empty()) from = night.started;
  capacity = night.capacity;
  acceptances.push_back(std::move(acceptance));
  const bool all_slower = comparison.speed && comparison.speed->trend == Change::Trend::Worse;
  std::map<std::string_view, const ComparedCase*> compared;
  for (const ComparedCase& c : comparison.cases) compared[c.id] = &c;
  std::vector<LevelCase> kept;
  for (const Observed& seen : night.cases) {
    const LevelCase* old = find(seen.id);
    LevelCase& c =
        kept.emplace_back(old != nullptr && old->workload == seen.figures.workload ? *old : LevelCase{seen.id});
    c.take_outcome(seen);
    const std::vector<Measure> measures = night.measures(seen);
    // A case that fails keeps its figures, for when it is mended.
    std::erase_if(c.series, [&](const Series& series) {
      const auto now = std::ranges::find(measures, series.figure, &Measure::figure);
      if (now == measures.end()) return seen.passed();
      const bool moves =
          has_got_worse(*compared.at(c.id), series.figure) || (all_slower && series.figure == speed_gauge.name);
      return now->setup.standing() != series.setup.standing() || (moves && now->setup == series.setup);
    });
    for (const Measure& measure : measures) {
      if (own_series(c, measure.figure, measure.setup) == nullptr)
        c.series.push_back({measure.figure, measure.setup, night.time, {measure.reading}});
    }
  }
  cases = std::move(kept);
  index();
}

const LevelCase* Level::find(const std::string& id) const {
  const auto place = places_.find(id);
  return place == places_.end() ? nullptr : &cases[place->second];
}

LevelCase& Level::add(LevelCase c) {
  places_[c.id] = cases.size();
  return cases.emplace_back(std::move(c));
}

void Level::index() {
  places_.clear();
  for (size_t place = 0; place < cases.size(); ++place) places_[cases[place].id] = place;
}

}  // namespace isograd
