// The gate's status, and the line that says what it rests on.

#include "reports/compare/gate.hpp"

namespace isograd {
namespace {

using Trends = std::map<Change::Trend, int>;

/// Empty if all that the level has was compared.
std::string why_no_verdict(const History& history, const Level& level, const Tally& tally,
                           const Comparison& comparison) {
  const auto stops = [&](Code code) {
    return std::ranges::any_of(comparison.findings,
                               [&](const Finding& found) { return found.code == code && !found.warning; });
  };
  if (stops(Code::WrongRun)) return "the run that was to be judged has no report";
  if (const Summary& summary = history.judged.summary; !history.judged.is_whole())
    return fmt::format("{} is not whole{}", comparison.runs.back().label,
                       summary.stopped ? ", since " + *summary.stopped : "");
  if (level.from.empty()) return "there is no earlier run, so this one starts the history";
  if (tally.results == 0) return "the runs have no case in common";
  if (stops(Code::DevicesLost)) return "devices were lost";
  if (stops(Code::LoadedMachine)) return "the machine was loaded";
  const auto open =
      std::ranges::count_if(comparison.cases, [](const ComparedCase& c) { return c.is_stopped() && !c.regressed(); });
  return open == 0 ? "" : fmt::format("a figure of {} could not be compared", count_of(open, "case"));
}

std::string baseline_text(const History& history, const Level& level) {
  if (!level.acceptances.empty()) {
    const Acceptance& last = level.acceptances.back();
    return fmt::format("the level accepted for {} ({})", last.run, quote(last.reason));
  }
  if (history.nights.size() == 1 && history.record.from.empty() && !history.folder) return "the earlier run";
  return fmt::format("the level of the oldest runs, from {} on, since none was accepted", level.from);
}

std::string trends_text(const Trends& trends) {
  constexpr std::array words = {"too noisy to say", "the same", "faster", "slower"};
  Strings parts;
  for (const auto& [trend, count] : trends)
    parts.insert(parts.begin(), fmt::format("{} {}", count, words.at(static_cast<size_t>(trend))));
  return join(parts);
}

std::string coverage_text(const History& history, const Level& level, const Tally& tally, const Comparison& comparison,
                          const Trends& trends) {
  const auto count_in = [](const auto& counts, const Gauge& gauge) {
    return counts.contains(gauge.name) ? counts.at(gauge.name) : 0;
  };
  const auto text = [](const Gauge& gauge, int count) {
    return fmt::format("{} of {}", gauge.name, count_of(count, gauge.figure == nullptr ? "collective" : "case"));
  };
  Strings compared = {fmt::format("results of {}", count_of(tally.results, "case"))};
  Strings left_out;
  if (const auto others =
          std::ssize(comparison.cases) -
          std::ranges::count_if(comparison.cases, [](const ComparedCase& c) { return c.baseline && c.runs.back(); });
      others > 0)
    left_out.push_back(count_of(others, "case") + " that only one side has");
  for (const Gauge& gauge : gauges) {
    const int done = count_in(tally.compared, gauge);
    // Any case may have the first three, but only some have collectives.
    const int others = gauge.figure == nullptr ? count_in(tally.left_out, gauge) : tally.results - done;
    if (done > 0)
      compared.push_back(text(gauge, done) + (&gauge == &speed_gauge ? " (" + trends_text(trends) + ")" : ""));
    if (others > 0) left_out.push_back(done == 0 ? std::string(gauge.name) : text(gauge, others));
  }
  if (tally.results == 0) return "Nothing was compared.";
  return fmt::format(
      "Compared at a threshold of {}% with {}: {}.{} Not compared: {}.", significant(100 * comparison.threshold),
      baseline_text(history, level), join(compared),
      comparison.speed ? fmt::format(" Overall: {}.", change_text(*comparison.speed, "faster", "slower")) : "",
      left_out.empty() ? "nothing" : join(left_out));
}

}  // namespace

void conclude(const History& history, const Level& level, const Tally& tally, Comparison& comparison) {
  Trends trends;
  int noisy = 0;
  for (const ComparedCase& c : comparison.cases) {
    const auto is_noisy = [](const std::optional<Change>& change) {
      return change && change->trend == Change::Trend::Noisy;
    };
    if (c.speed) ++trends[c.speed->trend];
    noisy += static_cast<int>(is_noisy(c.speed) || is_noisy(c.memory) || is_noisy(c.energy) ||
                              std::ranges::any_of(c.bandwidths, is_noisy, &ComparedBandwidth::change));
  }
  const auto regressed = std::ranges::count_if(comparison.cases, &ComparedCase::regressed);
  const std::string why = why_no_verdict(history, level, tally, comparison);
  std::string& text = comparison.verdict = "No regression.";
  comparison.gate_status = ExitStatus::AsExpected;
  if (regressed > 0 || has_regression(comparison.findings)) {
    comparison.gate_status = ExitStatus::Failed;
    Strings parts;
    if (has_regression(comparison.findings)) parts.emplace_back("The run as a whole is slower");
    if (regressed > 0)
      parts.push_back(fmt::format("{} of {} regressed", regressed, count_of(std::ssize(comparison.cases), "case")));
    text = join(parts, ", and ");
    text += why.empty() ? "." : fmt::format(", and {}.", why);
  } else if (!why.empty()) {
    comparison.gate_status = ExitStatus::NoVerdict;
    text = fmt::format("No verdict: {}.", why);
  } else if (noisy > 0 || (comparison.speed && comparison.speed->trend == Change::Trend::Noisy)) {
    text =
        fmt::format("Too noisy to say for {}; nothing is worse beyond the noise.",
                    noisy > 0 ? fmt::format("{} of {}", noisy, count_of(tally.results, "case")) : "the run as a whole");
  }
  if (const int unexpected = history.judged.summary.unexpected; unexpected > 0)
    text += fmt::format(" {} has {} not as expected.", comparison.runs.back().label, count_of(unexpected, "case"));
  text += ' ' + coverage_text(history, level, tally, comparison, trends);
  if (2 * noisy > tally.results && !comparison.has(Code::LoadedMachine))
    comparison.findings.push_back(finding_of(
        {Code::TooNoisy},
        "for most cases a change at the threshold would not show. More runs in the baseline help, and so does {}",
        history.judged.cases.front().benched ? "a larger --seconds." : "timing with isograd bench."));
}

}  // namespace isograd
