#pragma once

#include "harness/plan/workload.hpp"
#include "reference/store.hpp"

namespace isograd::reference {

/// What clipping multiplies gradients of this norm by, as in torch.nn.utils.clip_grad_norm_.
double clip_factor(const OptimizerSettings& settings, double norm);

/// What one update depends on beside the tensors. The diagnosis varies it to explain a wrong update.
struct UpdateRule {
  double lr;
  int count;  ///< Of updates, this one included.
  bool decays;
};

/// AdamW, SGD with momentum and Muon, as torch.optim defines them, on a span of a tensor at a time and in its dtype.
class Optimizer {
 public:
  Optimizer(const OptimizerSettings& settings, const Spill& spill, Precision orthogonalises_in)
      : settings_(settings), moments_(spill), orthogonalises_in_(orthogonalises_in) {}

  /// The spans in which it takes a parameter. Muon needs all of it at once.
  std::vector<Range> spans_of(const ParameterSpec& spec) const;

  /// A span of one of the arrays that are updated, with its values before the step and its clipped gradient.
  struct Input {
    std::string name;
    int64_t size;
    Range span;
    bool decays;
    int step;
    at::Tensor parameter;
    at::Tensor gradient;
    int skipped = 0;    ///< Of the earlier steps.
    Shape matrix = {};  ///< If Muon updates it.
  };
  struct Moments {
    at::Tensor first;
    at::Tensor second;
  };

  /// Takes the gradient into the moments. Once for each element and step, in the steps' order.
  Moments absorb(const Input& input);
  /// What absorb gave, until the next step is absorbed.
  Moments absorbed(const Input& input) const;

  UpdateRule rule(const Input& input) const {
    return {settings_.lr_at(input.step), input.step + 1 - input.skipped, input.decays};
  }
  at::Tensor updated(const Input& input, const Moments& moments, const UpdateRule& rule) const;

 private:
  Moments stored(const Input& input) const;
  Moments advanced(const Input& input, Moments moments) const;

  OptimizerSettings settings_;
  Store moments_;
  Precision orthogonalises_in_;
};

}  // namespace isograd::reference
