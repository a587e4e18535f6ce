#pragma once

#include "harness/judge/reference/reference.hpp"

// From a failed check to a finding. Each function tests its hypotheses against the reference, names one only if it
// fits the numbers, and otherwise gives the facts.

namespace isograd::judge {

/// `failing` is in the model's order, and empty if only the whole model's scale is off.
Finding explain_gradients(StepReference& reference, const Gaps& gaps, const GradientTolerances& tolerances,
                          const Names& failing);
/// `used` holds the norm of each rank that did not clip by the `right` one.
Finding explain_norm(const Evidence& evidence, const Gaps& gaps, double right, const std::map<int, double>& used);

}  // namespace isograd::judge
