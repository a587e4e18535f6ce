#pragma once

#include <limits>
#include <set>

#include "harness/judge/gaps.hpp"

// Every tolerance of the product. docs/method.md gives the reasons and the measured margins.

namespace isograd::judge {

/// How many yardsticks the subject may be from the oracle.
constexpr double k = 8;
constexpr int further_baselines = 4;
/// A sketch's estimate of a distance is within this factor of it, but for about one time in 100,000 at worst.
constexpr double sketch_distortion = 2;
/// The relative error of a baseline past which the tolerance would be over half the gradient.
constexpr double coarsest_baseline = 0.5 / k;
/// Gradients that pass against so exact a baseline cannot be those of other samples.
constexpr double sharp_baseline = 1e-3 / k;

constexpr double fp64_eps = std::numeric_limits<double>::epsilon();
constexpr double fp32_eps = std::numeric_limits<float>::epsilon();
constexpr double fp16_eps = 0x1p-10;
constexpr double bf16_eps = 0x1p-7;

constexpr double master_eps(Precision precision) { return precision == Precision::Fp64 ? fp64_eps : fp32_eps; }
constexpr Precision baseline_of(Precision precision) {
  return precision == Precision::Fp64 ? Precision::Fp32 : precision;
}
/// Of the baseline.
constexpr double baseline_eps(Precision precision) {
  if (precision == Precision::Fp16) return fp16_eps;
  return works_in_bf16(precision) ? bf16_eps : fp32_eps;
}

/// From the baseline's distance to a yardstick. In fp64 the oracle has no better run to be measured against, so the
/// fp32 distance is scaled down, with room for the oracle's own rounding.
constexpr double yardstick_scale(Precision precision) {
  return precision == Precision::Fp64 ? 64 * fp64_eps / fp32_eps : 1;
}

/// The most that the baseline's whole gradient may be from the oracle's, relative to it.
constexpr double baseline_cap(Precision precision) {
  return is_mixed(precision) ? 0.1 * baseline_eps(precision) / bf16_eps : 2e-5;
}
/// The same for a script's one-process runs. Noise that is not seeded would pass for rounding, and widen every
/// tolerance.
constexpr double rerun_cap(double working_eps, bool draws_noise) {
  const double usual = k * baseline_cap(working_eps > fp32_eps ? Precision::Bf16 : Precision::Fp32);
  return draws_noise ? std::min(usual, coarsest_baseline) : coarsest_baseline;
}

/// For a clipping norm of gradients with this eps, relative to it.
constexpr double norm_tolerance(double eps) { return (eps > fp32_eps ? 4 : 16) * eps; }

/// An RMS error of the softmax's sums, relative to them, that the baseline's own rounding covers.
constexpr double usual_softmax_error = 4 * fp32_eps;

/// For copies of a parameter whose gradients differ by rounding, from the length of the way that it has come.
constexpr double drift_tolerance(double travelled) { return travelled / 100; }

/// For the L2 norm of a gradient that is summed from this many pieces.
inline double gradient_floor(double working_eps, double pieces) {
  return 4 * working_eps * (working_eps > fp32_eps ? 1 : std::sqrt(pieces));
}

/// By a script's name for it.
inline double eps_of(std::string_view precision) {
  if (precision == "fp64" || precision == "fp32") return precision == "fp64" ? fp64_eps : fp32_eps;
  return precision == "bf16" ? bf16_eps : fp16_eps;
}

// An audit's. Each is relative to the size of what it compares.

/// For sums in fp64 of equal tensors, which two machines may add up in different orders.
constexpr double sums_tolerance = 1e-12;
/// For copies of a parameter that have had equal gradients. Kernels may differ in their last bit between machines.
constexpr double copy_tolerance = k * fp32_eps;
/// For copies whose gradients have differed by this share, relative to how far they have moved. Adam moves an element
/// by its gradient's sign, which flips for that share of them; the rest is for the distortion of four sums.
inline double copy_drift_tolerance(double gradient_gap) { return 4 * k * std::sqrt(gradient_gap); }
/// For a sum of so many terms that is rounded to this eps, where the size is the sum of the terms' norms.
inline double sum_tolerance(double eps, double terms) {
  return k * eps * std::max(0.5, std::sqrt(terms) / 4) + sums_tolerance;
}
/// For one result that was computed twice. Kernels that add in no fixed order differ, and deep layers amplify that.
constexpr double repeat_tolerance(double working_eps) {
  return k * std::max(working_eps, baseline_cap(Precision::Fp32));
}
/// For an element of a weight, which decay and the update each round. Fused kernels take Adam's bias correction in
/// fp32, where 1 - beta^t keeps only about four digits.
inline double move_tolerance(double eps, double value, double longest) {
  return 2 * eps * std::abs(value) + std::max(1e-3, 4 * k * eps) * longest;
}

/// A tensor of the oracle's that is this much smaller than its like is zero, but for fp64's rounding.
constexpr double zero_share = 1e-10;

/// error ÷ tolerance, where no error uses nothing of even a zero tolerance.
inline double share(double error, double tolerance) { return error == 0 ? 0 : error / tolerance; }

/// Whether a hypothesis that gives `candidate` explains a norm that is `used` in place of `right`.
inline bool explains_norm(double candidate, double used, double right) {
  return std::abs(candidate - used) < std::min(1e-3 * used, std::abs(right - used) / 10);
}

/// What PyTorch's own norm() may add to the relative error of the norm of the subject's gradients. On a CPU it sums a
/// tensor in one run, and loses 81 eps at a million elements.
double norm_allowance(const Evidence& evidence, Precision precision);
/// From the oracle's and the baseline's losses for each token, of which `tokens` count.
double loss_tolerance(Precision precision, const at::Tensor& oracle, const at::Tensor& baseline, int64_t tokens);
double curve_tolerance(Precision precision, double loss, double token_gap);
/// For a router's regret, from the oracle's and the baseline's for each token.
double routing_tolerance(Precision precision, const at::Tensor& oracle, const at::Tensor& baseline);
/// For the L2 norm of what an fp8 operand is off by beyond its own rounding, from the baseline's distance to the
/// oracle.
inline double operand_tolerance(double yardstick, double norm) { return std::max(k * yardstick, bf16_eps * norm); }
/// For each element.
at::Tensor update_tolerance(Precision precision, const at::Tensor& parameter, double lr);
/// The farthest that Adam's update number `count` can move an element, over the learning rate, whatever the gradients.
double longest_adam_step(int count);

/// The share of its tolerance that a script's update of a 16-bit parameter uses, from the norms of it and its error.
double coarse_update_share(double error, double update, double largest_parameter, double eps);
/// The same for each element of a wider one. The optimizer is not known, so the `longest` move in the `right` update
/// stands for the learning rate, and the `nudged` runs' updates show its own sensitivity.
at::Tensor update_shares(const at::Tensor& error, const at::Tensor& parameter, const at::Tensor& right, double longest,
                         const std::vector<at::Tensor>& nudged, double eps);

/// The share of a tolerance that is used, and its bounds. They differ only where it comes from a sketch.
struct ToleranceUse {
  double least = 0;
  double likely = 0;  ///< NaN if a gradient has one.
  double most = 0;

  bool is_open() const { return least <= 1 && most > 1; }
};

struct GradientTolerances {
  struct Entry {
    double norm;     ///< Of the oracle's gradient.
    double l2;       ///< For the error's L2 norm.
    double element;  ///< For its largest element.

    /// A wider tolerance could not tell the gradient from half of it.
    bool judged() const { return l2 <= norm / 2; }
    ToleranceUse used_by(const TensorGaps& gaps) const;
  };

  struct Rounding {
    double to_yardstick;  ///< From a rerun's distance.
    double floor;         ///< No relative tolerance is smaller: a rerun can be exact by luck.
    double master_eps;
    /// A gradient that is zero is a sum of terms that cancel. A script's can be that of a parameter that is not used.
    bool zeros_cancel = false;
    bool is_coarse = false;  ///< A bug can be as small as the tolerance.
    /// The width of a trained model, or 0. One token can make most of a tensor's error there, and one feature all of a
    /// vector's, so a rerun's error is often small by luck.
    int64_t trained_width = 0;
    /// The subject rounds each rank's gradient on its own, or compresses it, which no rerun does.
    bool rounds_unseen = false;
    std::set<std::string> unused = {};  ///< Experts with no token, whose gradients are exactly zero.
    /// For a parameter of the queries or the keys, the values' weight. A query that sees one key gives them nothing, as
    /// the difference of two terms that are as large as the values' gradient, and that a rerun may sum alike.
    std::map<std::string, std::string> cancel_in = {};
  };

  /// The farthest of the reruns gives the yardstick.
  GradientTolerances(const Gaps& gaps, const Rounding& rounding);
  /// Takes each of the other's tolerances that is wider.
  void include(const GradientTolerances& other);

  /// But for the oracle's own rounding, as a key bias's gradient is.
  bool is_zero(const Entry& entry) const { return entry.norm < zero_share * norm; }
  ToleranceUse scale_used_by(const Gaps& gaps) const;
  /// The largest share, of a tensor or of the scale.
  ToleranceUse used_by(const Gaps& gaps) const;

  std::map<std::string, Entry> tensors;
  double norm = 0;            ///< Of the oracle's whole gradient.
  double baseline_error = 0;  ///< Of the baseline's whole gradient, relative.
  double scale = 0;           ///< For |⟨subject, oracle⟩ / ⟨oracle, oracle⟩ - 1|.
};

}  // namespace isograd::judge
