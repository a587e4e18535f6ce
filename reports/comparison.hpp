#pragma once

#include "reports/report.hpp"

// The last of several runs against those before it. docs/compare.md describes the same.

namespace isograd {

constexpr const char* comparison_format = "isograd-comparison";

/// Of one figure, from the baseline to the last run.
struct Change {
  enum class Trend { Noisy, Same, Better, Worse };

  double ratio = 1;
  double margin = 0;  ///< The ratio times or over 1 + margin is its 95% interval.
  Trend trend = Trend::Noisy;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("ratio", self.ratio);
    field("margin", self.margin);
    field("trend", self.trend);
  }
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

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("result", self.result);
    field("workload", self.workload);
    field("oversubscribed", self.oversubscribed);
    field("tokens_per_second", self.tokens_per_second);
    field("peak_memory_bytes", self.peak_memory_bytes);
    field("device_utilisation", self.device_utilisation);
    field("joules_per_token", self.joules_per_token);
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

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("id", self.id);
    field("runs", self.runs);
    field("baseline", self.baseline);
    field("speed", self.speed);
    field("memory", self.memory);
    field("energy", self.energy);
    field("findings", self.findings);
    field("reproduce", self.reproduce);
  }
};

struct ComparedRun {
  std::string label;
  std::string source;
  std::string started;
  std::string suite;
  bool in_baseline = false;
  Summary summary;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("label", self.label);
    field("source", self.source);
    field("started", self.started);
    field("suite", self.suite);
    field("in_baseline", self.in_baseline);
    field("summary", self.summary);
  }
};

struct EnvironmentDifference {
  std::string key;
  std::vector<std::optional<std::string>> values;  ///< For each run.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("key", self.key);
    field("values", self.values);
  }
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

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("format", self.format);
    field("version", self.version);
    field("threshold", self.threshold);
    field("gate_status", self.gate_status);
    field("verdict", self.verdict);
    field("findings", self.findings);
    field("speed", self.speed);
    field("runs", self.runs);
    field("environment", self.environment);
    field("cases", self.cases);
  }
};

/// `runs` has two or more. `threshold` is the least change that counts, as a share.
Comparison compare_runs(const std::vector<Report>& runs, double threshold);
/// Throws UsageError.
Comparison decode_comparison(const Json& json, const fs::path& path);

/// Such as "+3% (+-5%) same". `better` and `worse` are the figure's words, such as "faster" and "slower".
std::string change_text(const Change& change, const char* better, const char* worse);

}  // namespace isograd
