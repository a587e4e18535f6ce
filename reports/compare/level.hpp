#pragma once

#include "reports/compare/night.hpp"

// The accepted level: how each case ends, and the readings that its figures are held to. Its record is a few nights
// of the history, so that the gate says the same once those nights are pruned.

namespace isograd {

/// As [time, figure, its measured deviation].
void to_json(Json& json, const Reading& reading);
void from_json(const Json& json, Reading& reading);

/// One figure of one case, measured in one way.
struct Series {
  std::string figure;
  Setup setup;
  int64_t since = 0;  ///< Earlier nights do not count.
  std::vector<Reading> nights = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(figure, setup, since, nights); }
};

struct LevelCase {
  /// The series that was measured most like this, or null if none compares with it.
  const Series* nearest(const Measure& measure) const;
  const Series* any(std::string_view figure) const;
  void take_outcome(const Observed& c);

  std::string id;
  std::string workload = {};
  std::string result = {};
  std::string cause = {};
  bool as_expected = false;
  std::vector<Series> series = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(id, workload, result, cause, as_expected, series); }
};

class Level {
 public:
  /// Throws UsageError.
  static Level decode(const Json& json, const fs::path& path);
  /// Keeps just the nights that each level rests on, for the record.
  void trim(double threshold);
  std::string text() const;

  /// Another record of the same history. The later acceptance counts.
  void merge(Level other);
  /// Takes the readings of the next night, and what is new or mended in it. Nothing that got worse is taken.
  void absorb(const Night& night, double threshold);
  /// So that a run is not in its own baseline, unless it is all that was accepted.
  void forget(const Night& night);
  /// Takes all that stopped the gate in this comparison of the night.
  void accept(const Night& night, const Comparison& comparison, Acceptance acceptance);

  const LevelCase* find(const std::string& id) const;
  /// When the run that was last accepted started.
  int64_t accepted_time() const { return acceptances.empty() ? INT64_MIN : seconds_of(acceptances.back().run); }

  std::string format = level_format;
  int version = 1;
  std::string from;  ///< When its first night started.
  std::vector<Acceptance> acceptances;
  Capacity capacity;
  std::vector<LevelCase> cases;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(format, version, from, acceptances, capacity, cases); }

 private:
  LevelCase& add(LevelCase c);
  void index();

  std::map<std::string, size_t> places_;
  bool has_nights_ = false;  ///< Beyond the record's.
};

}  // namespace isograd
