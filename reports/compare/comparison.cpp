#include "reports/compare/comparison.hpp"

#include <cmath>

#include "harness/support/error.hpp"

namespace isograd {

bool has_regression(const std::vector<Finding>& findings) {
  return std::ranges::any_of(
      findings, [](const Finding& finding) { return !finding.warning && finding.code.severity() == Severity::Fail; });
}

bool ComparedCase::regressed() const { return has_regression(findings); }

Comparison decode_comparison(const Json& json, const fs::path& path) {
  try {
    if (json.at("version") != Comparison().version) fail("this isograd reads version {}", Comparison().version);
    auto comparison = decode<Comparison>(json);
    const size_t runs = comparison.runs.size();
    if (runs == 0 ||
        std::ranges::any_of(comparison.cases, [&](const ComparedCase& c) { return c.runs.size() != runs; }) ||
        std::ranges::any_of(comparison.environment, [&](const auto& row) { return row.values.size() != runs; }))
      fail("its rows do not have one entry for each run");
    for (const ComparedRun& run : comparison.runs) seconds_of(run.started);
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
