#pragma once

#include "harness/bench/round.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// All that was measured of a case.
struct Measured {
  const Case& c;
  bool on_cpu;
  bool by_cpu_time;  ///< Ranks shared cores, so the clock also counted the others' turns.
  const std::vector<Round>& rounds;
  Manifests traced;  ///< The last traced step's, if the case was traced.
};

/// What one manifest says of its rank.
RankResult describe_rank(const trace::Manifest& manifest);

/// Fills in the verdict's ranks, and its metrics but for the gradient error.
void summarise(const Measured& measured, Verdict& verdict);

/// The same for a script, whose verdict has its ranks and its samples in a step already.
void summarise_script(const std::vector<Round>& rounds, bool by_cpu_time, Verdict& verdict);

/// Steps within a round share whatever disturbs it, so the interval comes from the rounds' medians.
std::optional<StepSeconds> step_seconds(const std::vector<std::vector<double>>& rounds);

}  // namespace isograd
