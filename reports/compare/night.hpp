#pragma once

#include "reports/compare/environment.hpp"
#include "reports/compare/noise.hpp"

// A run, cut down to what is compared, so that years of them fit in memory.

namespace isograd {

/// A kind of figure that is gated.
struct Gauge {
  std::string_view name;
  const char* words;
  Code worse;
  bool more_is_better;
  bool is_timed;
  std::optional<double> Figures::* figure = nullptr;
  std::optional<Change> ComparedCase::* change = nullptr;
};
inline constexpr std::array<Gauge, 4> gauges = {
    {{"speed", "tokens a second", Code::Slower, true, true, &Figures::tokens_per_second, &ComparedCase::speed},
     {"memory", "peak memory", Code::MoreMemory, false, false, &Figures::peak_memory_bytes, &ComparedCase::memory},
     {"energy", "energy a token", Code::MoreEnergy, false, true, &Figures::joules_per_token, &ComparedCase::energy},
     {"bandwidth", "the bus bandwidth", Code::LessBandwidth, true, true}}};
inline constexpr const Gauge& speed_gauge = gauges.front();
/// A figure has its gauge's name, or else a collective's.
const Gauge& gauge_of(std::string_view figure);

/// How a figure was measured.
struct Setup {
  std::string hardware;  ///< A hash.
  bool on_gpus = false;
  bool oversubscribed = false;
  bool benched = false;

  /// Figures compare only if this is equal. More is the better way to measure.
  int standing() const { return (on_gpus ? 2 : 0) + (oversubscribed ? 0 : 1); }
  bool operator==(const Setup&) const = default;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(hardware, on_gpus, oversubscribed, benched); }
};

struct Measure {
  std::string figure;
  Setup setup;
  Reading reading;
};

struct Bandwidth {
  std::string collective;
  int64_t bytes;
  double bytes_per_second;
};

/// One case in one run.
struct Observed {
  std::string id;
  Figures figures;
  std::string cause = {};  ///< Its finding's code.
  bool as_expected = false;
  bool on_gpus = false;
  bool benched = false;
  Reading noise = {};  ///< Of its time.
  double seconds = 0;
  std::vector<Bandwidth> bandwidths = {};

  bool passed() const { return figures.result == status_name(Status::Pass); }
};

struct Night : RunHead {
  static Night of(const Report& report);
  /// Those that a comparison shows. It does not say how they were measured, so they have no `hardware`.
  static std::vector<Night> of(const Comparison& comparison, const fs::path& path);

  /// Sets what follows from the head, once the shards are merged.
  void derive();
  /// On a loaded machine, only those that are not times.
  std::vector<Measure> measures(const Observed& c) const;
  /// Whether they are copies of one run, or one is a part of the other.
  bool is_same_run(const Night& other) const;

  std::vector<Observed> cases;
  int64_t time = 0;
  std::string hardware;
  Capacity capacity;
  Facts facts;
};

}  // namespace isograd
