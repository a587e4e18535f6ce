#pragma once

#include "harness/judge/tolerance.hpp"
#include "reports/result.hpp"

// From a failed check to a finding. Each function tests its hypotheses against the reference, names one only if it
// fits the numbers, and otherwise gives the facts.

namespace isograd::judge {

Finding explain_loss(const Evidence& evidence);
/// `failing` is in the model's order, and empty if only the whole model's scale is off.
Finding explain_gradients(const GradientEvidence& evidence, const GradientTolerances& tolerances,
                          const std::vector<std::string>& failing);
/// `squares` holds the squared norm of each of the subject's gradients.
Finding explain_norm(const Evidence& evidence, const std::map<std::string, double>& squares,
                     const std::vector<int>& ranks);
Finding explain_update(const Evidence& evidence, const trace::PieceReader& next,
                       const std::vector<std::string>& failing);

/// A finding if the ranks' rows do not cover the global batch evenly.
std::optional<Finding> explain_rows(const Evidence& evidence);

/// Equal weights for unequal pieces of the batch, and only some of its pieces, as far as the manifests show pieces.
std::vector<Rival> rivals_of(const Evidence& evidence);

}  // namespace isograd::judge
