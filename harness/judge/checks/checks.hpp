#pragma once

#include "harness/judge/reference/model/subject.hpp"
#include "harness/judge/reference/reference.hpp"

// Each check scores itself in the ledger. If it fails, it adds the finding and returns false.

namespace isograd::judge {

// These throw trace::Damaged.
void require_copies(const trace::PieceReader& pieces, const std::function<int(const std::string&)>& copies_of);
void require_gradients(const trace::PieceReader& pieces, const char* kind, bool may_be_partitioned);

bool reject_damaged(const trace::Damaged& error, std::optional<int> step, Ledger& ledger);

bool check_gradients(StepReference& reference, const Gaps& gaps, GradientTolerances tolerances, Ledger& ledger);
bool check_clipping(const StepReference& reference, const Gaps& gaps, Ledger& ledger);
bool check_update(StepReference& reference, const Gaps& gaps, Ledger& ledger);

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
