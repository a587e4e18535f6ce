#include "harness/judge/tolerance.hpp"

#include <ATen/CPUGeneratorImpl.h>

#include <cmath>

namespace isograd::judge {
namespace {

GradientTolerances::Rounding rounding_of(const Evidence& evidence) {
  const Precision precision = evidence.precision();
  const Layout& layout = evidence.layout();
  return {yardstick_scale(precision),
          gradient_floor(precision == Precision::Bf16 ? bf16_eps : master_eps(precision),
                         static_cast<double>(layout.dp()) * layout.passes() * layout.tp),
          master_eps(precision), /*zeros_cancel=*/true};
}

/// In fp64, each moved by up to this share of itself.
Tensors nudge(const Tensors& parameters, double unit, uint64_t seed) {
  at::Generator random = at::detail::createCPUGenerator(seed);
  Tensors nudged;
  for (const auto& [name, parameter] : parameters)
    nudged[name] = at::empty_like(parameter, at::kDouble).uniform_(1 - unit, 1 + unit, random).mul_(parameter);
  return nudged;
}

/// How far the oracle's whole gradient moves, relative to itself, when each parameter moves by one rounding of the
/// baseline's precision. It is in fp64, so it shows the workload's own sensitivity, whatever the device does.
double rounding_sensitivity(const Evidence& evidence) {
  const double unit = (evidence.precision() == Precision::Bf16 ? bf16_eps : fp32_eps) / 2;
  const Outcome moved = evidence.rerun.oracle(nudge(evidence.parameters, unit, /*seed=*/0), evidence.step, {});
  double distance = 0;
  double norm = 0;
  for (const auto& [name, oracle] : evidence.oracle.gradients) {
    distance = std::hypot(distance, l2(moved.gradients.at(name) - oracle));
    norm = std::hypot(norm, l2(oracle));
  }
  return share(distance, norm);
}

}  // namespace

double baseline_limit(const Evidence& evidence, double error) {
  const double cap = baseline_cap(evidence.precision());
  // Past the cap, either the device is at fault or the workload amplifies rounding, as a very narrow model can.
  return error > cap ? std::max(cap, k * rounding_sensitivity(evidence)) : cap;
}

double norm_allowance(const Tensors& gradients, Precision precision) {
  double squares = 0;
  double lost = 0;
  for (const auto& [name, gradient] : gradients) {
    const at::Tensor narrow = gradient.to(at::kFloat);
    const double exact = l2(narrow);
    squares += exact * exact;
    // Each tensor's error counts in full, since errors that cancel here need not cancel in the subject's shards.
    lost += exact * std::abs(at::linalg_vector_norm(narrow).item<double>() - exact);
  }
  return k * share(lost, squares) * yardstick_scale(precision);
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

at::Tensor update_shares(const at::Tensor& error, const at::Tensor& parameter, const at::Tensor& right,
                         const std::vector<at::Tensor>& nudged, double eps) {
  // In 16 bits an update is about one rounding of its parameter, so only a whole tensor's can be judged.
  if (eps > fp32_eps)
    return at::scalar_tensor(share(l2(error), std::max(l2(right) / k, eps * parameter.abs().max().item<double>())),
                             at::kDouble);
  const at::Tensor usual =
      update_tolerance(eps < fp32_eps ? Precision::Fp64 : Precision::Fp32, parameter, right.abs().max().item<double>());
  double yardstick = 0;
  // The last bit of the parameter is in the usual tolerance already.
  for (const at::Tensor& update : nudged)
    yardstick = std::max(yardstick, ((update - right).abs() - usual).max().item<double>());
  return at::where(error.eq(0), 0.0, error / (usual + k * yardstick));
}

GradientErrors::GradientErrors(const GradientEvidence& evidence) {
  for (const std::string& name : evidence.names) {
    const at::Tensor& oracle = evidence.oracle.at(name);
    const at::Tensor error = evidence.gradients.at(name) - oracle;
    tensors[name] = {l2(error), error.abs().max().item<double>()};
    along_oracle += inner_product(error, oracle);
  }
}

GradientTolerances::GradientTolerances(const Evidence& evidence)
    : GradientTolerances(evidence.oracle.gradients, {&evidence.baseline.gradients}, rounding_of(evidence)) {}

GradientTolerances::GradientTolerances(const Tensors& oracle, const std::vector<const Tensors*>& reruns,
                                       const Rounding& rounding) {
  for (const auto& [name, gradient] : oracle) {
    tensors[name] = {l2(gradient), 0, 0};
    norm = std::hypot(norm, tensors[name].norm);
  }
  // Unlike std::max, this keeps a NaN.
  const auto raise = [](double& most, double value) { most = most >= value || std::isnan(most) ? most : value; };
  double largest_rms = 0;
  scale = 4 * rounding.master_eps;
  for (const Tensors* rerun : reruns) {
    double distance = 0;
    double along_oracle = 0;
    for (auto& [name, entry] : tensors) {
      const at::Tensor error = rerun->at(name) - oracle.at(name);
      const double own = l2(error);
      raise(entry.l2, own);
      raise(entry.element, error.abs().max().item<double>());
      raise(largest_rms, own / std::sqrt(static_cast<double>(error.numel())));
      distance = std::hypot(distance, own);
      along_oracle += inner_product(error, oracle.at(name));
    }
    raise(baseline_error, share(distance, norm));
    // Rounding usually lies across the gradient, and then barely changes its scale. When a few tokens dominate, as
    // late in training, it lies along it, and the rerun's own scale is nearly a whole yardstick off.
    raise(scale, (share(distance, norm) + share(std::abs(along_oracle), norm * norm)) * rounding.to_yardstick);
  }
  for (auto& [name, entry] : tensors) {
    const at::Tensor& gradient = oracle.at(name);
    // A few elements are too small a sample of what rounding does, and terms that cancel can do so exactly by luck.
    if (gradient.numel() < 16 || (rounding.zeros_cancel && is_zero(entry))) {
      entry.l2 = std::max(entry.l2, largest_rms * std::sqrt(static_cast<double>(gradient.numel())));
      entry.element = std::max(entry.element, largest_rms);
    }
    entry.l2 = std::max(k * rounding.to_yardstick * entry.l2, rounding.floor * entry.norm);
    entry.element =
        std::max(k * rounding.to_yardstick * entry.element, rounding.floor * gradient.abs().max().item<double>());
  }
}

double GradientTolerances::Entry::used_by(const GradientErrors::Entry& error) const {
  // A NaN makes the first share NaN, and std::max then keeps it.
  return std::max(share(error.l2, l2), share(error.element, element));
}

double GradientTolerances::scale_used_by(const GradientErrors& errors) const {
  return share(std::abs(errors.along_oracle), norm * norm) / scale;
}

double GradientTolerances::used_by(const GradientErrors& errors) const {
  double worst = scale_used_by(errors);
  for (const auto& [name, error] : errors.tensors) worst = std::max(worst, tensors.at(name).used_by(error));
  return worst;
}

GradientTolerances GradientTolerances::redrawn(const Evidence& evidence) const {
  GradientTolerances farthest = *this;
  for (int draw = 1; draw <= further_baselines; ++draw) {
    // Other last bits give other roundings. The oracle gets them too, so the nudge itself is no part of the distance.
    Tensors nudged = nudge(evidence.parameters, evidence.precision() == Precision::Bf16 ? bf16_eps : fp32_eps, draw);
    for (auto& [name, parameter] : nudged) parameter = parameter.to(at::kFloat);
    const Outcome baseline = evidence.rerun.baseline(nudged, evidence.step);
    const GradientTolerances again(evidence.rerun.oracle(nudged, evidence.step, {}).gradients, {&baseline.gradients},
                                   rounding_of(evidence));
    if (std::isnan(again.baseline_error) || again.baseline_error > baseline_limit(evidence, again.baseline_error))
      continue;
    for (auto& [name, entry] : farthest.tensors) {
      entry.l2 = std::max(entry.l2, again.tensors.at(name).l2);
      entry.element = std::max(entry.element, again.tensors.at(name).element);
    }
    farthest.scale = std::max(farthest.scale, again.scale);
  }
  return farthest;
}

}  // namespace isograd::judge
