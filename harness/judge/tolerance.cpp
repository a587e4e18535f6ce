#include "harness/judge/tolerance.hpp"

#include <cmath>

#include "harness/support/statistics.hpp"

namespace isograd::judge {
namespace {

/// Relative to each tensor. One whose gradient is all rounding says nothing of the others.
double median_error(const std::map<std::string, GradientTolerances::Entry>& errors) {
  std::vector<double> relative;
  for (const auto& [name, entry] : errors) {
    if (entry.l2 < entry.norm * coarsest_baseline) relative.push_back(entry.l2 / entry.norm);
  }
  return relative.empty() ? 0 : median(relative);
}

}  // namespace

double norm_allowance(const Evidence& evidence, Precision precision) {
  double squares = 0;
  double lost = 0;
  const auto add = [&](const trace::Sketched& size) {
    const double exact = std::sqrt(size.squares);
    squares += size.squares;
    // Each tensor's error counts in full, since errors that cancel here need not cancel in the subject's shards.
    lost += exact * std::abs(size.norm - exact);
  };
  for (const std::string& name : evidence.names) {
    const std::string key = evidence.key(name);
    if (evidence.pieces.is_sketched(key)) {
      for (const trace::Part& part : evidence.pieces.entries().at(key).parts) add(part.sketched());
    } else if (evidence.pieces.entries().contains(key)) {
      const at::Tensor narrow = evidence.pieces.assemble(key).to(at::kFloat);
      add({trace::sum_of_squares(narrow), at::linalg_vector_norm(narrow).item<double>()});
    }
  }
  return k * share(lost, squares) * yardstick_scale(precision);
}

double loss_tolerance(Precision precision, const at::Tensor& oracle, const at::Tensor& baseline, int64_t tokens) {
  const at::Tensor errors = baseline - oracle;
  // Token errors can cancel in the baseline's mean, so the yardstick is at least the mean's standard error.
  const double yardstick = std::max(std::abs(errors.sum().item<double>()), l2(errors)) * yardstick_scale(precision);
  return std::max(k * yardstick, 4 * master_eps(precision) * std::abs(oracle.sum().item<double>())) /
         static_cast<double>(tokens);
}

double curve_tolerance(Precision precision, double loss, double token_gap) {
  return std::max(k * token_gap * yardstick_scale(precision), 16 * master_eps(precision) * std::abs(loss));
}

double routing_tolerance(Precision precision, const at::Tensor& oracle, const at::Tensor& baseline) {
  const double floor = baseline_eps(precision) * std::max(1.0, oracle.abs().max().item<double>()) / 2;
  return k * std::max((baseline - oracle).abs_().max().item<double>(), floor) * yardstick_scale(precision);
}

at::Tensor update_tolerance(Precision precision, const at::Tensor& parameter, double lr) {
  return parameter.abs().to(at::kDouble).mul_(4).add_(256 * lr).mul_(master_eps(precision));
}

/// By Cauchy-Schwarz, over the weights that the two moments give to each step's gradient.
double longest_adam_step(int count) {
  constexpr double beta1 = OptimizerSettings::beta1;
  constexpr double beta2 = OptimizerSettings::beta2;
  constexpr double ratio = beta1 * beta1 / beta2;
  const double first = (1 - beta1) / (1 - std::pow(beta1, count));
  const double second = (1 - beta2) / (1 - std::pow(beta2, count));
  return first * std::sqrt((1 - std::pow(ratio, count)) / (1 - ratio) / second);
}

double coarse_update_share(double error, double update, double largest_parameter, double eps) {
  return share(error, std::max(update / k, eps * largest_parameter));
}

at::Tensor update_shares(const at::Tensor& error, const at::Tensor& parameter, const at::Tensor& right, double longest,
                         const std::vector<at::Tensor>& nudged, double eps) {
  const at::Tensor usual = update_tolerance(eps < fp32_eps ? Precision::Fp64 : Precision::Fp32, parameter, longest);
  double yardstick = 0;
  // The last bit of the parameter is in the usual tolerance already.
  for (const at::Tensor& update : nudged)
    yardstick = std::max(yardstick, ((update - right).abs() - usual).max().item<double>());
  return at::where(error.eq(0), 0.0, error / (usual + k * yardstick));
}

GradientTolerances::GradientTolerances(const Gaps& gaps, const Rounding& rounding) : scale(4 * rounding.master_eps) {
  std::vector<Distance> reruns;
  double largest_rms = 0;
  for (const auto& [name, tensor] : gaps) {
    Entry& entry = tensors[name] = {tensor.norm(), 0, 0};
    norm = std::hypot(norm, entry.norm);
    reruns.resize(tensor.reruns.size());
    for (size_t i = 0; i < reruns.size(); ++i) {
      const Distance& own = tensor.reruns[i];
      raise_to(entry.l2, own.l2());
      raise_to(entry.element, own.element);
      raise_to(largest_rms, own.l2() / std::sqrt(static_cast<double>(tensor.size)));
      reruns[i].squares += own.squares;
      reruns[i].along += own.along;
    }
  }
  for (const Distance& rerun : reruns) {
    raise_to(baseline_error, share(rerun.l2(), norm));
    // Rounding usually lies across the gradient, and then barely changes its scale. When a few tokens dominate, as
    // late in training, it lies along it, and the rerun's own scale is nearly a whole yardstick off.
    raise_to(scale, (share(rerun.l2(), norm) + share(std::abs(rerun.along), norm * norm)) * rounding.to_yardstick);
  }
  // Each element's rounding moves the scale by its share of the squared norm, and these errors add as squares.
  double fourths = 0;
  for (const auto& [name, tensor] : gaps) fourths += std::pow(tensor.oracle_largest * tensor.norm(), 2);
  if (rounding.rounds_unseen) raise_to(scale, rounding.floor / 4 * share(std::sqrt(fourths), norm * norm));
  const double usual = rounding.trained_width > 0 ? k * rounding.to_yardstick * median_error(tensors) : 0;
  for (auto& [name, entry] : tensors) {
    const TensorGaps& tensor = gaps.at(name);
    if (rounding.unused.contains(name)) continue;
    // A few elements are too small a sample of what rounding does, and terms that cancel can do so exactly by luck.
    if (tensor.size < 16 || (rounding.zeros_cancel && is_zero(entry))) {
      entry.l2 = std::max(entry.l2, largest_rms * std::sqrt(static_cast<double>(tensor.size)));
      entry.element = std::max(entry.element, largest_rms);
    }
    const double floor = std::max(rounding.floor, tensor.size <= rounding.trained_width ? usual : usual / 2);
    entry.l2 = std::max(k * rounding.to_yardstick * entry.l2, floor * entry.norm);
    entry.element = std::max(k * rounding.to_yardstick * entry.element, floor * tensor.oracle_largest);
    if (const auto values = rounding.cancel_in.find(name); values != rounding.cancel_in.end()) {
      const TensorGaps& terms = gaps.at(values->second);
      const double unit = k * rounding.master_eps;
      raise_to(entry.l2, unit * terms.norm() *
                             std::sqrt(share(static_cast<double>(tensor.size), static_cast<double>(terms.size))));
      raise_to(entry.element, unit * terms.oracle_largest);
    }
    // An outlying element has its share of the whole tensor's error, whatever one rerun happened to draw for it.
    if (rounding.trained_width > 0 && entry.judged() && entry.norm > 0)
      raise_to(entry.element, entry.l2 * tensor.oracle_largest / entry.norm);
  }
}

void GradientTolerances::include(const GradientTolerances& other) {
  for (auto& [name, entry] : tensors) {
    entry.l2 = std::max(entry.l2, other.tensors.at(name).l2);
    entry.element = std::max(entry.element, other.tensors.at(name).element);
  }
  scale = std::max(scale, other.scale);
}

ToleranceUse GradientTolerances::Entry::used_by(const TensorGaps& gaps) const {
  const auto times = [&](double factor) {
    double used = share(gaps.subject.l2() * (gaps.sketched ? factor : 1), l2);
    raise_to(used, share(gaps.subject.element, element));
    return used;
  };
  return {times(1 / sketch_distortion), times(1), times(sketch_distortion)};
}

ToleranceUse GradientTolerances::scale_used_by(const Gaps& gaps) const {
  double along = 0;
  double doubt = 0;
  for (const auto& [name, tensor] : gaps) {
    along += tensor.subject.along;
    if (tensor.sketched) doubt += tensor.subject.squares * (sketch_distortion * sketch_distortion - 1) / 2;
  }
  const auto used = [&](double value) { return share(value, norm * norm) / scale; };
  return {used(std::abs(along) - std::min(doubt, std::abs(along))), used(std::abs(along)),
          used(std::abs(along) + doubt)};
}

ToleranceUse GradientTolerances::used_by(const Gaps& gaps) const {
  ToleranceUse worst = scale_used_by(gaps);
  for (const auto& [name, tensor] : gaps) {
    const ToleranceUse own = tensors.at(name).used_by(tensor);
    raise_to(worst.least, own.least);
    raise_to(worst.likely, own.likely);
    raise_to(worst.most, own.most);
  }
  return worst;
}

}  // namespace isograd::judge
