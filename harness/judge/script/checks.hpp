#pragma once

#include "harness/judge/ledger.hpp"
#include "harness/judge/script/samples.hpp"

// The parts of a script's verdict that a reference model's has no need of.
namespace isograd::judge::script {

/// What the one-process runs on a part of the batch gave, if there are any.
std::vector<Rival> rivals_of(const Step& step, const Names& names);
/// A better finding than `general` for gradients that differ, from what only a script's trace holds.
/// "not-comparable" means that the difference need be no fault.
Finding explain_mismatch(const Step& step, const Samples& samples, Finding general);

/// `gradients` are the parallel run's, before clipping.
bool check_clipping(const Step& step, const Tensors& gradients, Ledger& ledger);
bool check_update(const Step& step, const Tensors& before, const RunStep& next, Ledger& ledger);

/// Participation and traffic.
void check_ranks(const Step& step, const Samples& samples, Ledger& ledger);
void describe_ranks(const RunStep& parallel, Verdict& verdict);

}  // namespace isograd::judge::script
