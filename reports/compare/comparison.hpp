#pragma once

#include "reports/model/report.hpp"
#include "reports/model/saved.hpp"

// One run against its history, as comparison.json has it. docs/compare.md describes the same.

namespace isograd {

/// Of one figure, from the accepted level to the judged run.
struct Change {
  enum class Trend { Noisy, Same, Better, Worse };

  double ratio = 1;
  double margin = 0;  ///< The ratio times or over 1 + margin is its 95% interval.
  Trend trend = Trend::Noisy;
  int runs = 1;                           ///< The ratio is of the median of the last so many.
  std::optional<std::string> since = {};  ///< When the first bad night started.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(ratio, margin, trend);
    ISOGRAD_OPTIONAL_FIELDS(runs, since);
  }
};
NLOHMANN_JSON_SERIALIZE_ENUM(Change::Trend, {{Change::Trend::Noisy, "noisy"},
                                             {Change::Trend::Same, "same"},
                                             {Change::Trend::Better, "better"},
                                             {Change::Trend::Worse, "worse"}})

/// One case in one run, or at the accepted level.
struct Figures {
  std::string result;
  std::string workload;
  bool oversubscribed = false;
  std::optional<double> tokens_per_second = {};
  std::optional<double> peak_memory_bytes = {};
  std::optional<double> device_utilisation = {};
  std::optional<double> joules_per_token = {};
  std::optional<std::string> id = {};  ///< Only if it is another configuration of the case.
  bool counts_samples = false;         ///< In place of tokens, as for a script.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(result, workload, oversubscribed, tokens_per_second, peak_memory_bytes, device_utilisation,
                   joules_per_token, id);
    ISOGRAD_OPTIONAL_FIELDS(counts_samples);
  }
};

struct ComparedBandwidth {
  std::string collective;
  double baseline = 0;
  double bus_bytes_per_second = 0;
  Change change;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(collective, baseline, bus_bytes_per_second, change); }
};

/// One figure over all nights.
struct Track {
  struct Step {
    int night = 0;  ///< The first at the new value.
    double ratio = 1;

    static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(night, ratio); }
  };

  std::string figure;
  std::vector<std::optional<double>> values = {};
  std::vector<Step> steps = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(figure, values, steps); }
};

struct ComparedCase {
  std::string id;
  std::vector<std::optional<Figures>> runs;
  std::optional<Figures> baseline;
  std::optional<Change> speed;
  std::optional<Change> memory;
  std::optional<Change> energy;
  std::vector<ComparedBandwidth> bandwidths;
  /// Those that are no warning are what the gate stops.
  std::vector<Finding> findings;
  std::string reproduce;
  std::vector<Track> history;

  bool is_stopped() const { return std::ranges::count(findings, false, &Finding::warning) > 0; }
  /// As against a case that is stopped only since it could not be compared.
  bool regressed() const;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(id, runs, baseline, speed, memory, energy, findings, reproduce);
    ISOGRAD_OPTIONAL_FIELDS(bandwidths, history);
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

struct Acceptance {
  std::string run;  ///< When it started.
  std::string at;
  std::string by;
  std::string reason;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(run, at, by, reason); }
};

struct HistoryNight {
  std::string started;
  std::string source;
  bool loaded = false;
  Strings changes = {};  ///< Of the environment, since the night before.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(started, source, loaded, changes); }
};

struct Comparison {
  std::string format = comparison_format;
  int version = 1;
  double threshold = 0;
  ExitStatus gate_status = ExitStatus::NoVerdict;
  std::string verdict;            ///< With what was compared, and what was not.
  std::vector<Finding> findings;  ///< Of the runs as a whole.
  std::optional<Change> speed;    ///< The geometric mean over the cases.
  std::vector<ComparedRun> runs;  ///< The latest few, and last the judged one.
  std::vector<EnvironmentDifference> environment;
  std::vector<ComparedCase> cases;
  std::vector<Acceptance> acceptances;
  std::vector<HistoryNight> nights;  ///< All, as in each Track.
  std::vector<Track> history;        ///< Of the geometric mean, against the level.

  bool has(Code code) const { return std::ranges::count(findings, FindingCode(code), &Finding::code) > 0; }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(format, version, threshold, gate_status, verdict, findings, speed, runs, environment, cases);
    ISOGRAD_OPTIONAL_FIELDS(acceptances, nights, history);
  }
};

/// Throws UsageError.
Comparison decode_comparison(const Json& json, const fs::path& path);

/// Whether one of these is a change for the worse.
bool has_regression(const std::vector<Finding>& findings);

/// Such as "+3% (+-5%) same". `better` and `worse` are the figure's words, such as "faster" and "slower".
std::string change_text(const Change& change, const char* better, const char* worse);

}  // namespace isograd
