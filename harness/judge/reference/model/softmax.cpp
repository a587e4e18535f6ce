#include "harness/judge/reference/model/softmax.hpp"

#include <numbers>

namespace isograd::judge::model {
namespace {

/// The mean logarithm of the gradients' distances from a model's. A wrong scale, which is a common bug, does not count.
double log_distance(const Step& step, const reference::Model& model) {
  const auto walk = [&](const Visit& visit) {
    reference::Walk own(model, step.parameters, step.index, step.anchors);
    walk_back({&own}, visit);
  };
  const Gaps gaps = measure(walk, &step.evidence);
  double sum = 0;
  for (const auto& [name, tensor] : gaps) {
    const double across = tensor.subject.squares - std::pow(share(tensor.subject.along, tensor.norm()), 2);
    sum += std::log(std::max(across, std::pow(fp32_eps * tensor.norm(), 2) + std::numeric_limits<double>::min())) / 2;
  }
  return sum / static_cast<double>(gaps.size());
}

}  // namespace

const Rerun& SoftmaxChoice::rerun_for(const Step& step, Ledger& ledger) {
  if (!subject_.may_have_lossy_softmax()) return step.rerun;
  if (!library_) library_ = std::make_unique<Rerun>(subject_, workplace_, step.rerun.plan, /*library_softmax=*/true);
  if (!(settled_ ? *settled_ : uses_library(step))) return step.rerun;
  ledger.note("baseline",
              "the subject has the error of PyTorch's log_softmax on a CPU, so the oracle was given it too");
  return *library_;
}

bool SoftmaxChoice::uses_library(const Step& step) {
  const Losses exact = reference::Walk::losses_of(step.rerun.oracle, step.parameters, step.index, step.anchors);
  const Losses lossy = reference::Walk::losses_of(library_->oracle, step.parameters, step.index, step.anchors);
  if (l2(lossy.of_tokens - exact.of_tokens) <= usual_softmax_error * std::sqrt(static_cast<double>(exact.tokens())))
    return false;
  const double lead = log_distance(step, step.rerun.baseline) - log_distance(step, library_->baseline);
  if (std::abs(lead) > std::numbers::ln2) return settled_.emplace(lead > 0);
  // Gradients that are far from both have a bug, and its diagnosis still needs the right oracle.
  const double loss = global_loss(step.pieces.manifests());
  return std::abs(loss - lossy.mean()) < std::abs(loss - exact.mean());
}

}  // namespace isograd::judge::model
