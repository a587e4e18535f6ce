#pragma once

#include "harness/judge/reference/model/rerun.hpp"
#include "harness/judge/reference/reference.hpp"
#include "reference/optimizer.hpp"

namespace isograd::judge::model {

/// One step of the subject, beside one device's losses from the subject's own parameters.
struct Step {
  Step(const Subject& subject, const Rerun& rerun, int index, const trace::PieceReader& pieces);

  const Layout& layout() const { return subject.c.layout_at(index); }
  Precision precision() const { return subject.c.workload.precision; }
  double loss_tolerance() const {
    return judge::loss_tolerance(precision(), oracle.of_tokens, baseline.of_tokens, oracle.tokens());
  }

  const Subject& subject;
  const Rerun& rerun;
  int index;
  const trace::PieceReader& pieces;
  Parameters parameters;
  Evidence evidence;
  Losses oracle;
  Losses baseline;
};

/// Those of step 0 are the first parameters, to which `init` holds the trace. `pieces` must outlive it.
Parameters traced_parameters(const Subject& subject, int step, const trace::PieceReader& pieces);

bool check_coverage(const Subject& subject, Ledger& ledger);
bool check_init(const Step& step, Ledger& ledger);

/// The most that a baseline which is `error` from the oracle may be, to serve as a yardstick.
double baseline_limit(const Step& step, double error);
bool check_baseline(const Step& step, const GradientTolerances& tolerances, Ledger& ledger);
bool check_loss(const Step& step, Ledger& ledger);
Finding explain_loss(const Step& step);
/// A finding if the ranks' rows do not cover the global batch evenly.
std::optional<Finding> explain_rows(const Step& step);
/// Equal weights for unequal pieces of the batch, and only some of its pieces, as far as the manifests show pieces.
std::vector<Hypothesis> hypotheses_of(const Step& step);

/// As much of one device's own training as check_curve needs.
FreeRun run_freely(const Case& c, const Rerun& rerun);
/// Records the curve in any case, and judges it only if nothing has failed.
void check_curve(const Subject& subject, const FreeRun& reference, const Rerun& rerun, Ledger& ledger);

}  // namespace isograd::judge::model
