#pragma once

#include "reference/optimizer.hpp"
#include "reference/walk.hpp"

namespace isograd::reference {

/// One device training on its own, from the workload's first parameters. Its whole state is in stores.
class Training {
 public:
  explicit Training(const Model& model) : Training(model, initial_parameters(model.workload)) {}
  Training(const Model& model, Parameters first)
      : model_(model),
        first_(std::move(first)),
        store_(model.setting.spill),
        optimizer_(model.workload.optimizer, model.setting.spill,
                   model.setting.orthogonalises_in.value_or(model.dtypes.master == at::kDouble ? Precision::Fp64
                                                                                               : Precision::Fp32)) {}

  /// Takes the next step, and returns its losses. It skips the step only if the anchors say so.
  Losses step(Anchors anchors = {});

  /// Whatever they are when it is called.
  Parameters parameters() const;
  /// Of the latest step, before clipping.
  at::Tensor gradient(const ParameterSpec& spec) const { return store_.read("gradient " + spec.name).view(spec.shape); }
  double norm() const { return norm_; }

 private:
  Losses differentiate(const Anchors& anchors);
  void update(const ParameterSpec& spec);

  const Model& model_;
  Parameters first_;
  Store store_;
  Optimizer optimizer_;
  int step_ = 0;
  int skipped_ = 0;
  double norm_ = 0;
};

}  // namespace isograd::reference
