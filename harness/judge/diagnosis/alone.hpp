#pragma once

#include "reports/model/findings.hpp"

// Mistakes that one process shares, and that need no second run. `verify` and `audit` both find them.

namespace isograd::judge {

inline Finding stale_optimizer(int step, const std::vector<int>& ranks, const std::string& name) {
  return finding_of({Code::StaleOptimizer, step, ranks, {name}},
                    "the optimizer holds none of the model's parameters, so {} and the others get gradients and never "
                    "change. Make the optimizer after the model is wrapped, sharded, moved or loaded with assign=True.",
                    printable(name));
}

inline Finding clipped_before_unscaling(int step, const std::vector<int>& ranks, double scale) {
  return finding_of({Code::ClipBeforeUnscale, step, ranks},
                    "the gradients are clipped at step {} while they still carry the loss scale, so the limit is {:g} "
                    "times too small. Call scaler.unscale_(optimizer) before clipping.",
                    step, scale);
}

inline Finding masks_redrawn(int step, const std::vector<int>& ranks, const std::string& module) {
  return finding_of({Code::MasksRedrawn, step, ranks},
                    "recomputation draws other random numbers than the forward pass did at step {}, as in {}, so "
                    "backward goes through other dropout masks than the loss. Keep the generator's state, as "
                    "preserve_rng_state=True does.",
                    step, quote(module));
}

}  // namespace isograd::judge
