#pragma once

#include "harness/judge/reference/model/step.hpp"

namespace isograd::judge::model {

bool is_unchanged(const Step& step, const trace::PieceReader& after, const std::string& name);

/// What the reference optimizer makes of the subject's own gradients at one step, beside the subject's next parameters.
class Update {
 public:
  /// `norm` stands in if no rank reports the one by which it clipped.
  Update(const Step& step, const trace::PieceReader& after, reference::Optimizer& optimizer, double norm);

  /// Takes the gradient into the optimizer's state, so it is called once for each parameter.
  UpdateError check(const std::string& name) { return compare(name, std::nullopt); }
  std::string cause(const Names& failing);

 private:
  /// A way in which an update can differ from the right one.
  struct Variant {
    bool decay_swapped = false;
    int count_shift = 0;
    int lr_shift = 0;
    bool by_pieces = false;  ///< Muon orthogonalises each piece of the trace by itself.
  };
  using Input = reference::Optimizer::Input;

  /// With a variant, the gradient has been absorbed already.
  UpdateError compare(const std::string& name, const std::optional<Variant>& variant);
  UpdateError compare_sketched(const ParameterSpec& spec, const std::optional<Variant>& variant);
  UpdateError compare_orthogonalised(const ParameterSpec& spec, const std::optional<Variant>& variant);
  reference::UpdateRule rule(const Input& input, const std::optional<Variant>& variant) const;
  at::Tensor updated(const Input& input, const std::optional<Variant>& variant);
  /// Counts shares of the tolerance for the elements from `first` on.
  void add(UpdateError& error, const std::string& name, const at::Tensor& shares, int64_t first) const;
  at::Tensor tolerance(const at::Tensor& before) const;

  const Step& step_;
  const trace::PieceReader& after_;
  reference::Optimizer& optimizer_;
  const OptimizerSettings& settings_;
  double clip_factor_;
};

}  // namespace isograd::judge::model
