#pragma once

#include "harness/judge/tolerance.hpp"
#include "reports/result.hpp"

// From a failed check to a finding. Each function tests its hypotheses against the reference, names one only if it
// fits the numbers, and otherwise gives the facts.

namespace isograd::judge {

Finding explain_loss(const Evidence& evidence);
/// `failing` is in the model's order, and empty if only the whole model's scale is off.
Finding explain_gradients(const Evidence& evidence, const GradientTolerances& tolerances,
                          const std::vector<std::string>& failing);
/// `squares` holds the squared norm of each of the subject's gradients.
Finding explain_norm(const Evidence& evidence, const std::map<std::string, double>& squares,
                     const std::vector<int>& ranks);
Finding explain_update(const Evidence& evidence, const trace::PieceReader& next,
                       const std::vector<std::string>& failing);

/// A finding if the ranks' rows do not cover the global batch evenly.
std::optional<Finding> explain_rows(const Evidence& evidence);

/// A way of weighing the batch's rows other than by their tokens.
struct RowHypothesis {
  std::string code;
  std::string message;
  std::vector<double> weights;
};

/// Equal weights for unequal pieces of the batch, as far as the manifests show such pieces.
std::vector<RowHypothesis> equal_weight_hypotheses(const Evidence& evidence);
/// Only some of the pieces.
std::vector<RowHypothesis> partial_batch_hypotheses(const Evidence& evidence);

/// "the dp_replicate degree", if `value` is within 2% of such a number of the layout.
std::optional<std::string> degree_named(const Layout& layout, double value);

/// The pipeline chunk in which a parameter is first used.
int chunk_of(const Architecture& model, const Layout& layout, const std::string& name);

}  // namespace isograd::judge
