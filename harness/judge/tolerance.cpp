#include "harness/judge/tolerance.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

namespace isograd::judge {
namespace {

/// No yardstick makes a relative tolerance smaller than this: the baseline can be exact by luck.
double relative_floor(const Evidence& evidence) {
  if (evidence.precision() == Precision::Bf16) return 4 * bf16_eps;
  const Layout& layout = evidence.layout();
  return 4 * master_eps(evidence.precision()) *
         std::sqrt(static_cast<double>(layout.dp()) * layout.passes() * layout.tp);
}

}  // namespace

double rounding_sensitivity(const Evidence& evidence) {
  const double unit = (evidence.precision() == Precision::Bf16 ? bf16_eps : fp32_eps) / 2;
  at::Generator random = at::detail::createCPUGenerator(/*seed_val=*/0);
  Tensors nudged;
  for (const auto& [name, parameter] : evidence.parameters) {
    nudged[name] = at::empty_like(parameter, at::kDouble).uniform_(1 - unit, 1 + unit, random).mul_(parameter);
  }
  const Outcome moved = evidence.rerun.oracle(nudged, evidence.step, {});
  double distance = 0;
  double norm = 0;
  for (const auto& [name, oracle] : evidence.oracle.gradients) {
    distance = std::hypot(distance, l2(moved.gradients.at(name) - oracle));
    norm = std::hypot(norm, l2(oracle));
  }
  return share(distance, norm);
}

double loss_tolerance(const Evidence& evidence) {
  const double loss = evidence.oracle.loss();
  // Token errors can cancel in the baseline's mean, so the yardstick is at least the mean's standard error.
  const double standard_error =
      l2(evidence.baseline.token_losses - evidence.oracle.token_losses) / static_cast<double>(evidence.oracle.tokens());
  const double yardstick =
      std::max(std::abs(evidence.baseline.loss() - loss), standard_error) * yardstick_scale(evidence.precision());
  return std::max(k * yardstick, 4 * master_eps(evidence.precision()) * std::abs(loss));
}

double curve_tolerance(Precision precision, double loss, double token_gap) {
  return std::max(k * token_gap * yardstick_scale(precision), 16 * master_eps(precision) * std::abs(loss));
}

at::Tensor update_tolerance(Precision precision, const at::Tensor& parameter, double lr) {
  return parameter.abs().to(at::kDouble).mul_(4).add_(256 * lr).mul_(master_eps(precision));
}

GradientTolerances::GradientTolerances(const Evidence& evidence) {
  const double to_yardstick = yardstick_scale(evidence.precision());
  double squares = 0;
  double error_squares = 0;
  double along_oracle = 0;
  double largest_rms = 0;
  for (const auto& [name, oracle] : evidence.oracle.gradients) {
    const at::Tensor error = evidence.baseline.gradients.at(name) - oracle;
    const Entry& distances = tensors[name] = {l2(oracle), l2(error), error.abs().max().item<double>()};
    squares += distances.norm * distances.norm;
    error_squares += distances.l2 * distances.l2;
    along_oracle += inner_product(error, oracle);
    largest_rms = std::max(largest_rms, distances.l2 / std::sqrt(static_cast<double>(oracle.numel())));
  }
  norm = std::sqrt(squares);
  baseline_error = share(std::sqrt(error_squares), norm);
  // Rounding usually lies across the gradient, and then barely changes its scale. When a few tokens dominate, as late
  // in training, it lies along it, and the baseline's own scale is nearly a whole yardstick off.
  const double own_scale_error = share(std::abs(along_oracle), squares);
  scale = std::max((baseline_error + own_scale_error) * to_yardstick, 4 * master_eps(evidence.precision()));

  const double floor = relative_floor(evidence);
  for (auto& [name, entry] : tensors) {
    const at::Tensor& oracle = evidence.oracle.gradients.at(name);
    // A few elements are too small a sample of what rounding does.
    if (oracle.numel() < 16) {
      entry.l2 = std::max(entry.l2, largest_rms * std::sqrt(static_cast<double>(oracle.numel())));
      entry.element = std::max(entry.element, largest_rms);
    }
    entry.l2 = std::max(k * to_yardstick * entry.l2, floor * entry.norm);
    entry.element = std::max(k * to_yardstick * entry.element, floor * oracle.abs().max().item<double>());
  }
}

}  // namespace isograd::judge
