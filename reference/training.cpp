#include "reference/training.hpp"

#include <cmath>

#include "harness/support/slices.hpp"

namespace isograd::reference {

Parameters Training::parameters() const {
  return [this](const ParameterSpec& spec, Range span) {
    const bool has_moved = step_ > skipped_ && store_.has(spec.name);
    return has_moved ? store_.read(spec.name, span) : first_(spec, span);
  };
}

Losses Training::differentiate(const Anchors& anchors) {
  Walk walk(model_, parameters(), step_, anchors);
  double squares = 0;
  while (const std::optional<GradientBlock> block = walk.next()) {
    const at::Tensor values = block->values.cpu();
    store_.write("gradient " + block->parameter->name, elements(block->parameter->shape), block->span.begin, values);
    for (const Range& slice : slices_of({0, values.numel()}))
      squares += values.narrow(0, slice.begin, slice.size()).to(at::kDouble).square().sum().item<double>();
  }
  norm_ = std::sqrt(squares);
  return walk.losses();
}

void Training::update(const ParameterSpec& spec) {
  model_.setting.progress(fmt::format("step {}, updating {}", step_, spec.name));
  const int64_t size = elements(spec.shape);
  for (const Range& span : optimizer_.spans_of(spec)) {
    const Optimizer::Input input{
        spec.name,
        size,
        span,
        spec.decays(),
        step_,
        parameters()(spec, span).to(model_.dtypes.master),
        store_.read("gradient " + spec.name, span).mul_(clip_factor(model_.workload.optimizer, norm_)),
        skipped_,
        model_.workload.optimizer.orthogonalises(spec) ? spec.shape : Shape{}};
    store_.write(spec.name, size, span.begin,
                 optimizer_.updated(input, optimizer_.absorb(input), optimizer_.rule(input)));
  }
}

Losses Training::step(Anchors anchors) {
  if (anchors.is_skipped) {
    Losses losses = Walk::losses_of(model_, parameters(), step_, anchors);
    ++skipped_;
    ++step_;
    return losses;
  }
  // Clipping needs the whole gradient's norm, so no update can start before the walk ends.
  Losses losses = differentiate(anchors);
  while (!std::isfinite(norm_) && anchors.make_room()) differentiate(anchors);
  for (const ParameterSpec& spec : model_.architecture.parameters) {
    if (model_.workload.trains(spec)) update(spec);
  }
  ++step_;
  return losses;
}

}  // namespace isograd::reference
