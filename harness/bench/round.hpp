#pragma once

#include "harness/spec/case.hpp"
#include "harness/telemetry/sample.hpp"
#include "harness/trace/manifest.hpp"

namespace isograd {

using Manifests = std::vector<trace::Manifest>;

/// One timed pass of all ranks.
struct Round {
  /// From a trace's `timed` folder. Throws trace::Damaged.
  Round(const fs::path& trace, const Case& c);
  /// A script's, with the steps that all its ranks have timed. There may be none.
  Round(const fs::path& trace, int ranks);

  /// Each step's time, which is its slowest rank's. Empty if a step has none.
  std::vector<double> seconds() const;

  std::vector<Manifests> warmup;
  std::vector<Manifests> steps;
  std::vector<std::optional<double>> own_utilisation;  ///< Where a rank has read its GPU's itself.
  Telemetry telemetry;

 private:
  explicit Round(const fs::path& trace);
};

inline fs::path telemetry_path(const fs::path& trace) { return trace / "timed" / "telemetry.json"; }
std::vector<std::vector<double>> seconds_of(const std::vector<Round>& rounds);
/// 0 if no rank has a timing.
double slowest(const Manifests& manifests);

}  // namespace isograd
