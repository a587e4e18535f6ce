#pragma once

#include <functional>

#include "harness/judge/reference/reference.hpp"

namespace isograd::judge {

/// The `replicas` check, over the steps of one trace.
///
/// Copies that a reduction made must be equal to the last bit. Ranks that read the same rows may instead compute a
/// gradient each, as tp ranks do for a norm. Unless the engine has exact copies,
/// those may differ by rounding, and their parameters by what that does to an update.
class Replicas {
 public:
  bool check_first_parameters(const Evidence& evidence, Ledger& ledger);
  bool check_gradients(const Evidence& evidence, const GradientTolerances& tolerances, Ledger& ledger);
  bool check_updated_parameters(StepReference& reference, Ledger& ledger);

 private:
  /// The L2 distance that copies of a tensor may have.
  using Slack = std::function<double(const std::string& name)>;
  bool check(const trace::PieceReader& pieces, const char* kind, const Names& names, const Copies& ranks,
             const Slack& slack, int step, Ledger& ledger);

  bool drifting_ = false;
  std::map<std::string, double> travelled_;  ///< The summed lengths of each parameter's updates while drifting.
};

}  // namespace isograd::judge
