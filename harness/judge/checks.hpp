#pragma once

#include "harness/judge/ledger.hpp"
#include "harness/judge/tolerance.hpp"

// Each check scores itself in the ledger. If it fails, it adds the finding and returns false.

namespace isograd::judge {

bool check_coverage(const Subject& subject, Ledger& ledger);
bool check_init(const Subject& subject, const trace::PieceReader& pieces, Rerun& rerun, Ledger& ledger);

bool check_baseline(const Evidence& evidence, const GradientTolerances& tolerances, Ledger& ledger);
bool check_loss(const Evidence& evidence, Ledger& ledger);
/// Where one token amplifies rounding, the error is nearly one random number, and one baseline's can be small by luck.
/// So before a narrow miss counts, one device's error is drawn a few more times.
bool review_narrow_miss(const Evidence& evidence, const GradientErrors& errors, GradientTolerances& tolerances,
                        Ledger& ledger);
bool check_gradients(const GradientEvidence& evidence, const GradientErrors& errors,
                     const GradientTolerances& tolerances, Ledger& ledger);
bool check_grad_norm(const Evidence& evidence, Ledger& ledger);
bool check_update(const Evidence& evidence, const trace::PieceReader& next, Ledger& ledger);

/// As much of one device's own training as check_curve needs.
FreeRun run_freely(const Case& c, Rerun& rerun);
/// Records the curve in any case, and judges it only if nothing has failed.
void check_curve(const Subject& subject, const FreeRun& reference, Rerun& rerun, Ledger& ledger);

void check_participation(const Subject& subject, Ledger& ledger);
/// Ranks that ran on one GPU, if there are any.
std::optional<Finding> find_shared_device(const std::vector<trace::Manifest>& manifests, int step);

/// What the ranks should have in common, for `balance`.
struct Workshare {
  std::vector<int> stages;          ///< For each rank.
  std::vector<double> stage_flops;  ///< For a token. Empty if they are not known.
  bool by_cpu_time;
  bool gate;
};
void check_balance(const std::vector<std::vector<trace::Manifest>>& steps, const Workshare& work, Ledger& ledger);
void check_balance(const Subject& subject, Ledger& ledger);
void check_memory(const Subject& subject, Ledger& ledger);
void check_traffic(const Subject& subject, Ledger& ledger);

}  // namespace isograd::judge
