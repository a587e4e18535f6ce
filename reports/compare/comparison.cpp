#include "reports/compare/comparison.hpp"

#include <cmath>
#include <set>

#include "harness/support/error.hpp"
#include "harness/support/statistics.hpp"
#include "reports/compare/environment.hpp"
#include "reports/compare/noise.hpp"

namespace isograd {
namespace {

using Trend = Change::Trend;
using Figure = std::optional<double> Figures::*;
/// One case in each run; null where the run does not have it.
using Row = std::vector<const CaseResult*>;

std::string label_of(size_t index) {
  return (index < 26 ? "" : label_of(index / 26 - 1)) + static_cast<char>('A' + index % 26);
}

Figures figures_of(const CaseResult& result) {
  const Metrics& metrics = result.verdict.metrics;
  Figures figures{outcome_text(result), result.workload, result.oversubscribed};
  // How fast a wrong result came is of no interest.
  if (result.verdict.status != Status::Pass) return figures;
  const auto positive = [](std::optional<double> figure) { return figure > 0 ? figure : std::nullopt; };
  figures.tokens_per_second = positive(metrics.tokens_per_second);
  figures.peak_memory_bytes = positive(static_cast<double>(metrics.peak_memory_bytes.value_or(0)));
  figures.device_utilisation = metrics.device_utilisation;
  figures.joules_per_token = positive(metrics.joules_per_token);
  return figures;
}

std::string config_difference(const CaseResult& before, const CaseResult& after) {
  Strings changes;
  for (const auto& [key, value] : after.config.items()) {
    const Json old = before.config.value(key, Json());
    if (old != value) changes.push_back(fmt::format("{} was {} and is {}", key, dump(old), dump(value)));
  }
  return changes.empty() ? "its data or its script has changed" : some_of(changes);
}

class Comparer {
 public:
  Comparer(const std::vector<Report>& runs, double threshold) : runs_(runs), last_(runs.size() - 1) {
    result_.threshold = threshold;
    result_.environment = environment_differences(runs);
    choose_baseline();
    std::map<std::string, size_t> places;
    for (size_t run = runs.size(); run-- > 0;) {
      for (const CaseResult& result : runs[run].cases) {
        const auto [place, is_new] = places.try_emplace(result.id, rows_.size());
        (is_new ? rows_.emplace_back(runs.size()) : rows_[place->second])[run] = &result;
      }
    }
  }

  Comparison run() {
    for (const Row& row : rows_) {
      ComparedCase& compared = result_.cases.emplace_back();
      for (const CaseResult* result : row) {
        compared.runs.push_back(result == nullptr ? std::nullopt : std::optional(figures_of(*result)));
        if (result == nullptr) continue;
        compared.id = result->id;
        compared.reproduce = result->reproduce;
      }
      if (row[last_] == nullptr) explain_absence(row, compared);
      if (row[last_] != nullptr) compare_outcomes(row, compared);
      if (row[last_] != nullptr) compare_figures(row, compared);
    }
    compare_overall();
    conclude();
    return std::move(result_);
  }

 private:
  /// Nights of unlike machines are no samples of one thing.
  void choose_baseline() {
    std::string hardware = hardware_of(runs_.back());
    const auto alike = [&](const Report& report) { return hardware_of(report) == hardware; };
    if (std::ranges::count_if(runs_, alike) == 1) hardware = hardware_of(runs_.front());
    Strings others;
    for (size_t run = 0; run < runs_.size(); ++run) {
      const Report& report = runs_[run];
      result_.runs.push_back(
          {label_of(run), report.source, report.started, report.suite, run < last_ && alike(report), report.summary});
      if (result_.runs.back().in_baseline) baseline_.push_back(run);
      if (run < last_ && !alike(report)) others.push_back(label_of(run));
    }
    if (!others.empty())
      result_.findings.push_back(finding_of(
          {Code::OtherDevices}, "the baseline leaves out {}, whose devices differ from its own.", some_of(others, 8)));
    if (!alike(runs_.back()))
      result_.findings.push_back(
          Finding{Code::OtherDevices, "the last run had other devices than the baseline, so a change may be theirs."});
  }

  /// The baseline's last word on a case. A whole run without it says that it was gone already.
  std::optional<size_t> latest(const Row& row) const {
    for (size_t i = baseline_.size(); i-- > 0;) {
      const Report& report = runs_[baseline_[i]];
      if (row[baseline_[i]] != nullptr) return baseline_[i];
      if (report.is_whole() && !report.shard && report.suite == runs_.back().suite) break;
    }
    return std::nullopt;
  }

  void explain_absence(const Row& row, ComparedCase& compared) const {
    const std::optional<size_t> before = latest(row);
    if (!before) return;
    compared.baseline = compared.runs[*before];
    const Report& last = runs_.back();
    const std::string why = last.summary.stopped.value_or(last.shard ? "it is only shard " + *last.shard : "");
    compared.findings.push_back(finding_of({Code::Vanished}, "{} has it, and {} does not{}{}.", label_of(*before),
                                           label_of(last_), why.empty() ? "" : ": ", why));
  }

  void compare_outcomes(const Row& row, ComparedCase& compared) const {
    const CaseResult& now = *row[last_];
    const std::optional<size_t> run = latest(row);
    const CaseResult* before = run ? row[*run] : nullptr;
    const Finding* cause = now.verdict.cause();
    const std::string outcome =
        cause == nullptr ? outcome_text(now) + "."
                         : fmt::format("{}, with {}: {}", outcome_text(now), cause->code.text(), cause->message);
    std::vector<Finding>& findings = compared.findings;
    if (before != nullptr && before->workload != now.workload) {
      findings.push_back(finding_of({Code::OtherWorkload},
                                    "it trains something else than in {}, so the case that was there is gone: {}.",
                                    label_of(run.value_or(0)), config_difference(*before, now)));
    }
    if (before == nullptr) {
      findings.push_back(now.as_expected ? Finding{Code::New, "the baseline does not have it."}
                                         : Finding{Code::NewFailure, "it is new, and is " + outcome});
      return;
    }
    // A case that went from no verdict to a wrong result, or from one bug to another, has something new to say.
    const auto code = [](const CaseResult& result) {
      return result.verdict.cause() == nullptr ? "" : result.verdict.cause()->code.text();
    };
    const bool same = before->verdict.status == now.verdict.status && before->as_expected == now.as_expected &&
                      code(*before) == code(now);
    const std::string was = fmt::format("it was {}{}{}, and is ", outcome_text(*before),
                                        code(*before).empty() ? "" : ", with ", code(*before));
    if (!now.as_expected) {
      findings.push_back(same ? Finding{Code::StillFailing, "it is still " + outcome}
                              : Finding{Code::NewFailure, was + outcome});
    } else if (!same) {
      findings.push_back({now.verdict.status == Status::Pass ? Code::Fixed : Code::ExpectedNow, was + outcome});
    }
  }

  /// The baseline's runs in which the figure means what it does in the last.
  std::vector<size_t> peers(const Row& row, Figure figure) const {
    const CaseResult& now = *row[last_];
    std::vector<size_t> found;
    for (const size_t run : baseline_) {
      if (row[run] == nullptr || row[run]->workload != now.workload || !(figures_of(*row[run]).*figure)) continue;
      if (figure == &Figures::peak_memory_bytes || row[run]->oversubscribed == now.oversubscribed) found.push_back(run);
    }
    const auto timed_otherwise = [&](size_t run) { return row[run]->bench.has_value() != now.bench.has_value(); };
    if (!std::ranges::all_of(found, timed_otherwise)) std::erase_if(found, timed_otherwise);
    return found;
  }

  static Reading reading_of(const CaseResult& result, Figure figure) {
    const double value = (figures_of(result).*figure).value_or(NAN);
    return figure == &Figures::peak_memory_bytes ? exact_reading(value) : timed_reading(value, result);
  }

  std::optional<Change> change_of(const Row& row, Figure figure) const {
    std::vector<Reading> nights;
    for (const size_t run : peers(row, figure)) nights.push_back(reading_of(*row[run], figure));
    if (nights.empty() || !(figures_of(*row[last_]).*figure)) return std::nullopt;
    return judge_change(nights, reading_of(*row[last_], figure),
                        {result_.threshold, runs_.back().cases.size(), figure == &Figures::tokens_per_second});
  }

  void compare_figures(const Row& row, ComparedCase& compared) const {
    if (const std::optional<size_t> before = latest(row)) compared.baseline = compared.runs[*before];
    for (const Figure figure : {&Figures::tokens_per_second, &Figures::peak_memory_bytes, &Figures::device_utilisation,
                                &Figures::joules_per_token}) {
      std::vector<double> logarithms;
      for (const size_t run : peers(row, figure))
        logarithms.push_back(std::log((figures_of(*row[run]).*figure).value_or(NAN)));
      if (compared.baseline && !logarithms.empty()) (*compared.baseline).*figure = std::exp(mean(logarithms));
    }
    const auto judge = [&](Figure figure, Code code, const char* name) {
      const std::optional<Change> change = change_of(row, figure);
      if (change && change->trend == Trend::Worse)
        compared.findings.push_back(finding_of({code}, "{} {}.", name, size_text(*change)));
      return change;
    };
    compared.speed = judge(&Figures::tokens_per_second, Code::Slower, "tokens a second");
    compared.memory = judge(&Figures::peak_memory_bytes, Code::MoreMemory, "peak memory");
    compared.energy = judge(&Figures::joules_per_token, Code::MoreEnergy, "energy a token");
    if (!compared.speed && compared.baseline && compared.baseline->tokens_per_second && compared.findings.empty()) {
      compared.findings.push_back({Code::SpeedNotCompared, row[last_]->verdict.metrics.tokens_per_second
                                                               ? "its ranks shared cores or GPUs on one side only."
                                                               : "the last run did not time it."});
    }
  }

  static std::string size_text(const Change& change) {
    return fmt::format(
        "{} by {}{}", change.ratio < 1 ? "fell" : "rose", format_percent(std::abs(change.ratio - 1)),
        change.margin < 0.005 ? "" : fmt::format(", where noise explains {}", format_percent(change.margin)));
  }

  /// A machine that is slower throughout shows here, even if each case alone is too noisy to tell.
  void compare_overall() {
    constexpr Figure speed = &Figures::tokens_per_second;
    std::vector<size_t> timed;
    std::map<size_t, size_t> counts;
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (!result_.cases[i].speed) continue;
      timed.push_back(i);
      for (const size_t run : peers(rows_[i], speed)) ++counts[run];
    }
    // Each night must give the same cases, so nights that lack many are left out, and then the cases that any lacks.
    std::erase_if(counts, [&](const auto& entry) { return 5 * entry.second < 4 * timed.size(); });
    std::erase_if(timed, [&](size_t i) {
      const std::vector<size_t> have = peers(rows_[i], speed);
      return std::ranges::any_of(counts, [&](const auto& entry) { return !contains(have, entry.first); });
    });
    if (timed.size() < 2 || counts.empty()) return;
    const auto overall = [&](size_t run) {
      std::vector<Reading> readings;
      for (const size_t i : timed) readings.push_back(reading_of(*rows_[i][run], speed));
      return mean_reading(readings);
    };
    std::vector<Reading> nights;
    for (const auto& [run, count] : counts) nights.push_back(overall(run));
    const Change change = result_.speed.emplace(judge_change(nights, overall(last_), {result_.threshold, 1, true}));
    if (change.trend == Trend::Worse)
      result_.findings.insert(result_.findings.begin(), finding_of({Code::Slower}, "over {} cases, tokens a second {}.",
                                                                   timed.size(), size_text(change)));
  }

  void conclude() {
    std::map<Trend, int> trends;
    int shared = 0;
    for (size_t i = 0; i < rows_.size(); ++i) {
      if (const std::optional<Change>& speed = result_.cases[i].speed) ++trends[speed->trend];
      shared += static_cast<int>(rows_[i][last_] != nullptr && latest(rows_[i]));
    }
    const auto regressed = std::ranges::count_if(result_.cases, &ComparedCase::regressed);
    const bool overall = std::ranges::count(result_.findings, false, &Finding::warning) > 0;
    std::string& text = result_.verdict = "No regression.";
    result_.gate_status = ExitStatus::AsExpected;
    if (regressed > 0 || overall) {
      result_.gate_status = ExitStatus::Failed;
      text = regressed > 0 ? fmt::format("{} of {} regressed.", regressed, count_of(std::ssize(rows_), "case"))
                           : "The run as a whole is slower.";
    } else if (shared == 0 || !runs_.back().is_whole()) {
      result_.gate_status = ExitStatus::NoVerdict;
      text = shared == 0 ? "No verdict: the runs have no case in common."
                         : fmt::format("No verdict: {} is not whole.", label_of(last_));
    }
    Strings parts;
    constexpr std::array words = {" too noisy to say", " the same", " faster", " slower"};
    for (const Trend trend : {Trend::Worse, Trend::Better, Trend::Same, Trend::Noisy}) {
      if (trends.contains(trend))
        parts.push_back(fmt::format("{}{}", trends[trend], words.at(static_cast<size_t>(trend))));
    }
    if (!parts.empty())
      text += fmt::format(" Speed, at a threshold of {}%: {}.", significant(100 * result_.threshold), join(parts));
    if (result_.speed) text += fmt::format(" Overall: {}.", change_text(*result_.speed, "faster", "slower"));
    if (runs_.back().summary.unexpected > 0)
      text += fmt::format(" {} has {} not as expected.", label_of(last_),
                          count_of(runs_.back().summary.unexpected, "case"));
    if (2 * trends[Trend::Noisy] > shared)
      result_.findings.push_back(
          finding_of({Code::TooNoisy},
                     "for most cases a change at the threshold would not show. More runs in the baseline help, and "
                     "so does {}",
                     runs_.back().cases.front().bench ? "a larger --seconds." : "timing with isograd bench."));
  }

  const std::vector<Report>& runs_;
  size_t last_;
  std::vector<size_t> baseline_;
  std::vector<Row> rows_;
  Comparison result_;
};

}  // namespace

Comparison compare_runs(const std::vector<Report>& runs, double threshold) { return Comparer(runs, threshold).run(); }

Comparison decode_comparison(const Json& json, const fs::path& path) {
  try {
    if (json.at("version") != Comparison().version) fail("this isograd reads version {}", Comparison().version);
    auto comparison = decode<Comparison>(json);
    const size_t runs = comparison.runs.size();
    if (runs < 2 ||
        std::ranges::any_of(
            comparison.cases, [&](const ComparedCase& c) { return c.runs.size() != runs; }) ||
        std::ranges::any_of(comparison.environment, [&](const auto& row) { return row.values.size() != runs; }))
      fail("its rows do not have one entry for each run");
    return comparison;
  } catch (const std::exception& error) {
    refuse("{} cannot be read as a comparison: {}", quote(path.string()), printable(error.what()));
  }
}

std::string change_text(const Change& change, const char* better, const char* worse) {
  const std::array words = {"too noisy", "same", better, worse};
  const double percent = std::round(100 * (change.ratio - 1));
  return fmt::format("{}{}%{} {}", percent > 0 ? "+" : "", fixed(percent + 0.0, 0),
                     change.margin < 0.005 ? "" : fmt::format(" (+-{})", format_percent(change.margin)),
                     words.at(static_cast<size_t>(change.trend)));
}

}  // namespace isograd
