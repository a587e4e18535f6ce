#pragma once

#include "reports/model/report.hpp"

// The last of several runs against those before it. docs/compare.md describes the same.

namespace isograd {

constexpr const char* comparison_format = "isograd-comparison";

/// Of one figure, from the baseline to the last run.
struct Change {
  enum class Trend { Noisy, Same, Better, Worse };

  double ratio = 1;
  double margin = 0;  ///< The ratio times or over 1 + margin is its 95% interval.
  Trend trend = Trend::Noisy;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(ratio, margin, trend); }
};
NLOHMANN_JSON_SERIALIZE_ENUM(Change::Trend, {{Change::Trend::Noisy, "noisy"},
                                             {Change::Trend::Same, "same"},
                                             {Change::Trend::Better, "better"},
                                             {Change::Trend::Worse, "worse"}})

/// One case in one run, or the baseline's geometric means.
struct Figures {
  std::string result;
  std::string workload;
  bool oversubscribed = false;
  std::optional<double> tokens_per_second = {};
  std::optional<double> peak_memory_bytes = {};
  std::optional<double> device_utilisation = {};
  std::optional<double> joules_per_token = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(result, workload, oversubscribed, tokens_per_second, peak_memory_bytes, device_utilisation,
                   joules_per_token);
  }
};

struct ComparedCase {
  std::string id;
  std::vector<std::optional<Figures>> runs;
  std::optional<Figures> baseline;
  std::optional<Change> speed;
  std::optional<Change> memory;
  std::optional<Change> energy;
  /// Those that are no warning are what the gate stops.
  std::vector<Finding> findings;
  std::string reproduce;

  bool regressed() const { return std::ranges::count(findings, false, &Finding::warning) > 0; }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(id, runs, baseline, speed, memory, energy, findings, reproduce);
  }
};

struct ComparedRun {
  std::string label;
  std::string source;
  std::string started;
  std::string suite;
  bool in_baseline = false;
  Summary summary;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(label, source, started, suite, in_baseline, summary); }
};

struct EnvironmentDifference {
  std::string key;
  std::vector<std::optional<std::string>> values;  ///< For each run.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(key, values); }
};

struct Comparison {
  std::string format = comparison_format;
  int version = 1;
  double threshold = 0;
  ExitStatus gate_status = ExitStatus::NoVerdict;
  std::string verdict;            ///< In a sentence or two.
  std::vector<Finding> findings;  ///< Of the runs as a whole.
  std::optional<Change> speed;    ///< The geometric mean over the cases.
  std::vector<ComparedRun> runs;
  std::vector<EnvironmentDifference> environment;
  std::vector<ComparedCase> cases;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(format, version, threshold, gate_status, verdict, findings, speed, runs, environment, cases);
  }
};

/// `runs` has two or more. `threshold` is the least change that counts, as a share.
Comparison compare_runs(const std::vector<Report>& runs, double threshold);
/// Throws UsageError.
Comparison decode_comparison(const Json& json, const fs::path& path);

/// Such as "+3% (+-5%) same". `better` and `worse` are the figure's words, such as "faster" and "slower".
std::string change_text(const Change& change, const char* better, const char* worse);

}  // namespace isograd
