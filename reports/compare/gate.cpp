#include "reports/compare/gate.hpp"

#include <fmt/chrono.h>

#include <cmath>
#include <set>

#include "reports/compare/origins.hpp"

namespace isograd {
namespace {

using Trend = Change::Trend;

constexpr size_t few = 3;

std::string label_of(size_t index) {
  return (index < 26 ? "" : label_of(index / 26 - 1)) + static_cast<char>('A' + index % 26);
}

std::string config_difference(const Json& before, const Json& after) {
  Strings changes;
  for (const auto& [key, value] : after.items()) {
    if (!before.is_object() || before.value(key, Json()) == value) continue;
    changes.push_back(fmt::format("{} was {} and is {}", key, dump(before.value(key, Json())), dump(value)));
  }
  return changes.empty() ? "its model, its data or its script has changed" : some_of(changes);
}

std::string size_text(const Change& change) {
  return fmt::format(
      "{} by {}{}{}", change.ratio < 1 ? "fell" : "rose", format_percent(std::abs(change.ratio - 1)),
      change.runs > 1 ? fmt::format(" over the last {} runs", change.runs) : "",
      change.margin < 0.005 ? "" : fmt::format(", where noise explains {}", format_percent(change.margin)));
}

std::string utc_text(int64_t time) { return fmt::format("{:%FT%TZ}", fmt::gmtime(static_cast<std::time_t>(time))); }

/// A figure that came and went in the level's own nights, as a short run's energy does, is not missed.
bool is_regular(const LevelCase& c, const Series& series) {
  const Series* speed = c.any(speed_gauge.name);
  const size_t count = std::min(series.nights.size(), level_nights);
  const auto is_among = [&](const Reading& night) {
    return night.time >= series.nights.front().time && night.time <= series.nights[count - 1].time;
  };
  return series.figure != gauges[2].name || speed == nullptr ||
         std::cmp_less_equal(std::ranges::count_if(speed->nights, is_among), count);
}

class Gate {
 public:
  Gate(const History& history, Level level, const GateOptions& options)
      : history_(history), judged_(history.judged), level_(std::move(level)), origins_(history) {
    result_.threshold = options.threshold;
    result_.acceptances = level_.acceptances;
    const size_t first = history.nights.size() - std::min(history.nights.size(), options.shown);
    for (size_t index = first; index < history.nights.size(); ++index)
      show(history.nights[index], !history.is_aside[index]);
    show(judged_, /*in_baseline=*/false);
    for (const Observed& c : judged_.cases) {
      const std::vector<Measure>& measures = measures_[c.id] = judged_.measures(c);
      timed_ += std::ranges::count_if(measures, [](const Measure& m) { return gauge_of(m.figure).is_timed; });
    }
  }

  Comparison run() {
    compare_overall();
    for (const Observed& now : judged_.cases) {
      ComparedCase& compared = add_case(now.id, origins_.nights().size() - 1);
      const LevelCase* before = level_.find(now.id);
      compare_outcomes(before, now, compared);
      if (before != nullptr && before->workload == now.figures.workload && now.passed())
        compare_figures(*before, now, compared);
    }
    for (const LevelCase& before : level_.cases) {
      if (!measures_.contains(before.id)) explain_absence(before);
    }
    fill_runs();
    review_machine();
    conclude(history_, level_, tally_, result_);
    return std::move(result_);
  }

 private:
  void show(const Night& night, bool in_baseline) {
    result_.runs.push_back(
        {label_of(shown_.size()), night.source, night.started, night.suite, in_baseline, night.summary});
    shown_.push_back(&night);
  }

  ComparedCase& add_case(const std::string& id, std::optional<size_t> night) {
    ComparedCase& compared = result_.cases.emplace_back();
    compared.id = id;
    if (night) compared.reproduce = origins_.details(*night, id).reproduce;
    if (const LevelCase* before = level_.find(id)) {
      Figures& figures = compared.baseline.emplace(Figures{before->result, before->workload});
      if (const Series* speed = before->any(speed_gauge.name)) figures.oversubscribed = speed->setup.oversubscribed;
      if (const auto last = latest(id, [](const Observed&) { return true; })) {
        figures.device_utilisation = origins_.row(id)[*last]->figures.device_utilisation;
        figures.id = origins_.row(id)[*last]->figures.id;
        figures.counts_samples = origins_.row(id)[*last]->figures.counts_samples;
      }
    }
    return compared;
  }

  void fill_runs() {
    std::map<std::string_view, ComparedCase*> by_id;
    for (ComparedCase& c : result_.cases) (by_id[c.id] = &c)->runs.resize(shown_.size());
    std::vector<const Facts*> facts;
    for (size_t run = 0; run < shown_.size(); ++run) {
      facts.push_back(shown_[run]->facts.empty() ? &judged_.facts : &shown_[run]->facts);
      for (const Observed& c : shown_[run]->cases) {
        if (const auto found = by_id.find(c.id); found != by_id.end()) found->second->runs[run] = c.figures;
      }
    }
    result_.environment = environment_differences(facts);
  }

  /// The last night before the judged one in which the case was so.
  std::optional<size_t> latest(const std::string& id, const auto& is_so) const {
    const Origins::Row& row = origins_.row(id);
    for (size_t night = row.size() - 1; night-- > 0;) {
      if (row[night] != nullptr && is_so(*row[night])) return night;
    }
    return std::nullopt;
  }

  void explain_absence(const LevelCase& before) {
    const std::string when = origins_.onset(origins_.row(before.id), [](const Observed* c) { return c == nullptr; });
    const std::string why = judged_.summary.stopped ? ": " + *judged_.summary.stopped : "";
    add_case(before.id, latest(before.id, [](const Observed&) { return true; }))
        .findings.push_back(finding_of({Code::Vanished}, "the baseline has it, and {} does not{}.{}",
                                       result_.runs.back().label, why, when));
  }

  void compare_outcomes(const LevelCase* before, const Observed& now, ComparedCase& compared) {
    const Origins::Row& row = origins_.row(now.id);
    const Origins::Details& details = origins_.details(row.size() - 1, now.id);
    const std::string outcome = now.cause.empty()
                                    ? now.figures.result + "."
                                    : fmt::format("{}, with {}: {}", now.figures.result, now.cause, details.message);
    const auto was = [&](const std::string& result, const std::string& cause) {
      return fmt::format("it was {}{}{}, and is {}", result, cause.empty() ? "" : ", with ", cause, outcome);
    };
    const auto when_failed = [&] {
      return origins_.onset(row, [](const Observed* c) { return c != nullptr && !c->as_expected; });
    };
    std::vector<Finding>& findings = compared.findings;
    if (before == nullptr) {
      if (!level_.from.empty())
        findings.push_back(now.as_expected ? Finding{Code::New, "the baseline does not have it."}
                                           : Finding{Code::NewFailure, "it is new, and is " + outcome + when_failed()});
      return;
    }
    ++tally_.results;
    if (before->workload != now.figures.workload) {
      const auto last = latest(now.id, [&](const Observed& c) { return c.figures.workload == before->workload; });
      findings.push_back(finding_of(
          {Code::OtherWorkload},
          "it trains something else than in the baseline, so the case that was there is gone: {}.{}",
          config_difference(last ? origins_.details(*last, now.id).config : Json(), details.config),
          origins_.onset(row,
                         [&](const Observed* c) { return c != nullptr && c->figures.workload != before->workload; })));
    }
    // A case that went from no verdict to a wrong result, or from one bug to another, has something new to say.
    if (!now.as_expected) {
      const bool same = before->result == now.figures.result && before->cause == now.cause;
      findings.push_back(same ? Finding{Code::StillFailing, "it is still " + outcome}
                              : Finding{Code::NewFailure, was(before->result, before->cause) + when_failed()});
      return;
    }
    const auto last = latest(now.id, [](const Observed&) { return true; });
    const std::string& result = last ? row[*last]->figures.result : before->result;
    const std::string& cause = last ? row[*last]->cause : before->cause;
    if (result != now.figures.result || cause != now.cause)
      findings.push_back({now.passed() ? Code::Fixed : Code::ExpectedNow, was(result, cause)});
  }

  /// Returns the level too. `nights` are all that the figure has, and `sound` those that count for its noise.
  std::pair<Change, double> judge(Readings nights, Readings sound, const Reading& now, const Standard& standard) const {
    const Baseline baseline(sound, now.assumed, standard);
    Change change = baseline.judge(now);
    if (change.trend == Trend::Worse) change.since = utc_text(baseline.first_bad(nights, now, change));
    return {change, baseline.level()};
  }

  std::string regression_text(const Change& change) const {
    return fmt::format("{}.{}", size_text(change), change.since ? origins_.onset(seconds_of(*change.since)) : "");
  }

  /// Among many figures from single launches, one is off on many a sound night. bench's rounds are several launches.
  double hiccup_of(const Measure& measure, bool is_link_slow) const {
    const Gauge& gauge = gauge_of(measure.figure);
    if (!gauge.is_timed || timed_ <= few) return 0;
    if (gauge.figure != nullptr) return measure.setup.benched ? 0 : launch_hiccup;
    return is_link_slow ? 0 : INFINITY;
  }

  /// A stall of any length can hit one collective, but a slow link slows most kinds.
  bool has_slow_link(const LevelCase& before, const std::vector<Measure>& measures) const {
    std::set<std::string> slowed;
    for (const Measure& other : measures) {
      const Series* series = gauge_of(other.figure).figure == nullptr ? before.nearest(other) : nullptr;
      if (series != nullptr && Baseline(series->nights, other.reading.assumed, {result_.threshold, timed_, true})
                                       .judge(other.reading)
                                       .trend == Trend::Worse)
        slowed.insert(split(other.figure, ' ').front());
    }
    return slowed.size() >= few;
  }

  void compare_figure(const Series& series, const Measure& measure, double hiccup, ComparedCase& compared) {
    const Gauge& gauge = gauge_of(measure.figure);
    std::vector<Reading> sound = series.nights;
    if (gauge.is_timed) std::erase_if(sound, [&](const Reading& night) { return bad_nights_.contains(night.time); });
    const auto [change, level] = judge(series.nights, sound.empty() ? series.nights : sound, measure.reading,
                                       {result_.threshold, timed_, gauge.more_is_better, hiccup});
    if (gauge.figure == nullptr) {
      compared.bandwidths.push_back({measure.figure, std::exp(level), std::exp(measure.reading.value), change});
    } else if (compared.baseline) {
      (*compared.baseline).*gauge.figure = std::exp(level);
      compared.*gauge.change = change;
    }
    ++tally_.compared[gauge.name];
    has_other_devices_ = has_other_devices_ || series.setup.hardware != measure.setup.hardware;
    if (change.trend != Trend::Worse) return;
    const bool of_samples = gauge.worse == Code::Slower && compared.baseline && compared.baseline->counts_samples;
    compared.findings.push_back(finding_of({gauge.worse}, "{}{} {}", of_samples ? "samples a second" : gauge.words,
                                           gauge.figure == nullptr ? " of " + measure.figure : "",
                                           regression_text(change)));
  }

  void compare_figures(const LevelCase& before, const Observed& now, ComparedCase& compared) {
    const std::vector<Measure>& measures = measures_.at(now.id);
    const bool is_link_slow = has_slow_link(before, measures);
    std::map<std::string, Strings> left_out;  // By the reason.
    const auto leave_out = [&](const Series& series, const std::string& why) {
      const Gauge& gauge = gauge_of(series.figure);
      ++tally_.left_out[gauge.name];
      if (gauge.figure != nullptr && compared.baseline)
        (*compared.baseline).*gauge.figure = std::exp(median_of(series.nights));
      if (gauge.is_timed && judged_.summary.is_loaded()) return;
      if (&gauge != &speed_gauge) return left_out[why].push_back(series.figure);
      compared.findings.push_back({Code::SpeedNotCompared, why + '.'});
    };
    for (const Measure& measure : measures) {
      if (const Series* series = before.nearest(measure)) {
        compare_figure(*series, measure, hiccup_of(measure, is_link_slow), compared);
      } else if (const Series* other = before.any(measure.figure)) {
        leave_out(*other, other->setup.on_gpus == measure.setup.on_gpus
                              ? "its ranks shared cores or GPUs on one side only"
                              : "it ran on GPUs on one side only");
      } else {
        ++tally_.left_out[gauge_of(measure.figure).name];
      }
    }
    for (const Series& series : before.series) {
      if (&series == before.any(series.figure) && std::ranges::count(measures, series.figure, &Measure::figure) == 0 &&
          is_regular(before, series))
        leave_out(series, "the last run did not measure it");
    }
    for (const auto& [why, figures] : left_out)
      compared.findings.push_back(finding_of({Code::FigureMissing}, "{}: {}.", some_of(figures), why));
    set_side_by_side(now, compared);
  }

  /// Two configurations get their ratio even where nothing can be said of it.
  void set_side_by_side(const Observed& now, ComparedCase& compared) const {
    if (compared.speed || !compared.baseline || !compared.baseline->id) return;
    const std::optional<double> theirs = origins_.row(now.id).front() == nullptr
                                             ? std::nullopt
                                             : origins_.row(now.id).front()->figures.tokens_per_second;
    if (theirs && now.figures.tokens_per_second) compared.speed = Change{*now.figures.tokens_per_second / *theirs};
  }

  /// A machine that is slower throughout shows here, even if each case alone is too noisy to tell.
  void compare_overall() {
    std::map<int64_t, std::vector<Reading>> by_night;
    std::vector<Reading> tonight;
    for (const auto& [id, measures] : measures_) {
      const LevelCase* before = level_.find(std::string(id));
      if (before == nullptr || measures.empty() || measures.front().figure != speed_gauge.name) continue;
      const Series* series = before->nearest(measures.front());
      if (series == nullptr || before->workload != origins_.row(before->id).back()->figures.workload) continue;
      const double centre = median_of(Readings(series->nights).first(std::min(series->nights.size(), level_nights)));
      for (const Reading& night : series->nights) by_night[night.time].emplace_back(night).value -= centre;
      tonight.emplace_back(measures.front().reading).value -= centre;
    }
    std::vector<Reading> nights;
    for (const auto& [time, cases] : by_night) {
      if (2 * cases.size() >= tonight.size()) nights.push_back(mean_reading(cases));
    }
    if (tonight.size() < 2 || nights.empty()) return;
    const Reading now = mean_reading(tonight);
    const Standard standard{result_.threshold, 1, true};
    const Baseline baseline(nights, now.assumed, standard);
    for (const Reading& night : nights) {
      if (baseline.is_bad(night)) bad_nights_.insert(night.time);
    }
    const Change& change = result_.speed.emplace(judge(nights, nights, now, standard).first);
    if (change.trend == Trend::Worse)
      result_.findings.push_back(
          finding_of({Code::Slower}, "over {} cases, tokens a second {}", tonight.size(), regression_text(change)));
  }

  void review_machine() {
    std::vector<Finding>& findings = result_.findings;
    if (history_.wrong_run)
      findings.push_back(
          finding_of({Code::WrongRun}, "{}. What is shown is the run of {}.", *history_.wrong_run, judged_.started));
    if (judged_.capacity.is_less_than(level_.capacity))
      findings.push_back(finding_of({Code::DevicesLost}, "the baseline had {}, and the last run {}.",
                                    level_.capacity.text(), judged_.capacity.text()));
    if (has_other_devices_)
      findings.push_back(
          {Code::OtherDevices, "the last run had other devices than the baseline, so a change may be theirs."});
    const auto loaded =
        std::ranges::count_if(history_.nights, [](const Night& night) { return night.summary.is_loaded(); });
    if (judged_.summary.is_loaded()) {
      findings.push_back(finding_of({Code::LoadedMachine},
                                    "other work took {} of the last run's cores, so its times say nothing.",
                                    format_percent(judged_.summary.load.value_or(0))));
    } else if (loaded > 0) {
      findings.push_back(finding_of({Code::LoadedMachine},
                                    "the baseline leaves out the times of {} on a loaded machine.",
                                    count_of(loaded, "run")));
      findings.back().warning = tally_.compared.contains(speed_gauge.name) || timed_ == 0;
    }
  }

  const History& history_;
  const Night& judged_;
  Level level_;
  Origins origins_;
  std::vector<const Night*> shown_;
  std::map<std::string_view, std::vector<Measure>> measures_;  ///< The judged run's, by case.
  size_t timed_ = 0;
  std::set<int64_t> bad_nights_;  ///< In which the whole machine was slow.
  bool has_other_devices_ = false;
  Tally tally_;
  Comparison result_;
};

}  // namespace

Comparison compare_runs(const History& history, Level level, const GateOptions& options) {
  level.forget(history.judged);
  return Gate(history, std::move(level), options).run();
}

}  // namespace isograd
