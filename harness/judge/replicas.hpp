#pragma once

#include <functional>

#include "harness/judge/ledger.hpp"
#include "harness/judge/tolerance.hpp"
#include "harness/plan/mesh.hpp"

namespace isograd::judge {

/// The `replicas` check, over the steps of one trace.
///
/// Copies that a reduction made must be equal to the last bit. Ranks that read the same rows may instead compute a
/// gradient each, as tp ranks do for a norm. The native engine keeps even those equal. PyTorch does not, so there
/// they may differ by rounding, and their parameters by what that does to an update.
class Replicas {
 public:
  struct Ranks {
    std::optional<Mesh> mesh;
    /// For each rank, a number that it shares with the ranks that read the same rows. Empty demands equal bits.
    std::vector<int> readers;
  };

  bool check_gradients(const trace::PieceReader& pieces, const char* kind, const Names& names, const Ranks& ranks,
                       const GradientTolerances& tolerances, int step, Ledger& ledger);
  /// `before` holds the previous step's parameters, if there is one.
  bool check_parameters(const trace::PieceReader& pieces, const Names& names, const Ranks& ranks, const Tensors& before,
                        int step, Ledger& ledger);

 private:
  /// The L2 distance that copies of a tensor may have.
  using Slack = std::function<double(const std::string& name)>;
  bool check(const trace::PieceReader& pieces, const char* kind, const Names& names, const Ranks& ranks,
             const Slack& slack, int step, Ledger& ledger);

  bool drifting_ = false;
  std::map<std::string, double> travelled_;  ///< The summed lengths of each parameter's updates while drifting.
};

}  // namespace isograd::judge
