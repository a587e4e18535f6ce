#pragma once

#include <cmath>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/spec/case.hpp"

namespace isograd::judge {

/// How a subject is spread over its ranks, as far as the diagnosis needs it in order to name a cause.
struct Partitioning {
  Partitioning() = default;
  Partitioning(const Workload& workload, const Layout& layout);

  /// "the dp_replicate degree", if `value` is within 2% of such a number.
  std::optional<std::string> degree_named(double value) const;

  std::vector<std::pair<int, std::string>> degrees;  ///< The likeliest cause first.
  int microbatches = 1;
  // A pipeline's parts: its stages, or its chunks.
  int parts = 1;
  std::string part_noun = "stage";
  std::vector<int> stage_of_rank;
  std::map<std::string, int> part_of;  ///< Where each parameter is first used.
  std::set<std::string> shared;        ///< Parameters that two parts use.
  std::set<std::string> experts;       ///< Those of routed experts.
  int ep = 1;
  int cp = 1;
};

inline bool near(double a, double b) { return std::abs(a - b) <= 0.02 * std::abs(b); }

}  // namespace isograd::judge
