#pragma once

#include "harness/judge/reference/model/choices.hpp"
#include "harness/judge/reference/model/rerun.hpp"
#include "harness/judge/reference/reference.hpp"
#include "reference/optimizer.hpp"

namespace isograd::judge::model {

/// One step of the subject, beside one device's losses from the subject's own parameters.
struct Step {
  Step(const Subject& subject, const Rerun& rerun, int index, const trace::PieceReader& pieces, const Choices& choices);

  const Layout& layout() const { return subject.c.layout_at(index); }
  Precision precision() const { return subject.c.workload.precision; }
  double loss_tolerance() const {
    return judge::loss_tolerance(precision(), oracle.of_tokens, baseline.of_tokens, oracle.tokens());
  }
  /// Other last bits give other roundings. The oracle gets them too, so the nudge itself is no part of the distance.
  Parameters redrawn_parameters(int draw) const;

  const Subject& subject;
  const Rerun& rerun;
  int index;
  const trace::PieceReader& pieces;
  const Choices& choices;
  Parameters parameters;
  reference::Anchors anchors;  ///< For every rerun of it.
  Evidence evidence;
  Losses oracle;
  Losses baseline;
  int skipped = 0;  ///< Of the earlier steps.
};

/// A wrong way to compute a step. Its message follows "those of" or "with".
struct Mistake {
  Code code;
  std::string message;
  reference::Anchors anchors;
};

/// One device's summed loss, and its count of tokens, on what a rank says that it computed.
struct Share {
  double sum = 0;
  int64_t tokens = 0;
};
Share share_of(const Losses& losses, const trace::Manifest& manifest);
/// The positions of each row that a rank has.
at::Tensor positions_of(const trace::Manifest& manifest, int64_t seq_len);

/// Those of step 0 are the first parameters, to which `init` holds the trace. `pieces` must outlive it.
Parameters traced_parameters(const Subject& subject, int step, const trace::PieceReader& pieces);

bool check_coverage(const Subject& subject, Ledger& ledger);
bool check_init(const Step& step, Ledger& ledger);

/// The most that a baseline which is `error` from the oracle may be, to serve as a yardstick.
double baseline_limit(const Step& step, double error);
bool check_baseline(const Step& step, const GradientTolerances& tolerances, Ledger& ledger);
bool check_loss(const Step& step, Ledger& ledger);
/// Whether the ranks have summed their gradients in fp32.
bool check_reduction_type(const Step& step, Ledger& ledger);
bool check_routing(const Step& step, Ledger& ledger);
/// The parameters of the experts that got no token.
std::set<std::string> unused_experts(const Step& step);
bool check_scaling(const Step& step, double right_scale, Ledger& ledger);
bool check_skipped_step(const Step& step, const trace::PieceReader& after, Ledger& ledger);
bool check_fp8_weights(const Step& step, Ledger& ledger);

std::vector<Mistake> forward_mistakes(const Step& step);
std::vector<Mistake> balance_mistakes(const Step& step);
/// A finding if one of the forward mistakes makes a layer's choices right.
std::optional<Finding> explain_routing(const Step& step, const std::string& prefix, double tolerance);
/// Names the part of a segment in which backward first goes wrong, if that is one where ranks exchange tokens.
Finding locate_in_backward(const Step& step, const Finding& general);
Finding explain_loss(const Step& step);
/// A finding if the ranks' rows do not cover the global batch evenly.
std::optional<Finding> explain_rows(const Step& step);
/// Equal weights for unequal pieces of the batch, and only some of its pieces, as far as the manifests show pieces,
/// and the mistakes above.
std::vector<Hypothesis> hypotheses_of(const Step& step);

/// As much of one device's own training as check_curve needs.
struct FreeRuns {
  FreeRun traced;
  FreeRun timed;  ///< The same, unless the two passes made different choices.
};
FreeRuns run_freely(const Subject& subject, const Rerun& rerun);
/// Records the curve in any case, and judges it only if nothing has failed.
void check_curve(const Subject& subject, const FreeRuns& runs, const Rerun& rerun, Ledger& ledger);

}  // namespace isograd::judge::model
