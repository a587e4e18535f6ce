#pragma once

#include <limits>

#include "harness/judge/evidence.hpp"

// Every tolerance of the product. docs/method.md gives the reasons and the measured margins.

namespace isograd::judge {

/// How many yardsticks the subject may be from the oracle.
constexpr double k = 8;
constexpr int further_baselines = 4;

constexpr double fp64_eps = std::numeric_limits<double>::epsilon();
constexpr double fp32_eps = std::numeric_limits<float>::epsilon();
constexpr double bf16_eps = 0x1p-7;

constexpr double master_eps(Precision precision) { return precision == Precision::Fp64 ? fp64_eps : fp32_eps; }

/// From the baseline's distance to a yardstick. In fp64 the oracle has no better run to be measured against, so the
/// fp32 distance is scaled down, with room for the oracle's own rounding.
constexpr double yardstick_scale(Precision precision) {
  return precision == Precision::Fp64 ? 64 * fp64_eps / fp32_eps : 1;
}

/// The most that the baseline's whole gradient may be from the oracle's, relative to it.
constexpr double baseline_cap(Precision precision) { return precision == Precision::Bf16 ? 0.1 : 2e-5; }

constexpr double norm_tolerance(Precision precision) { return 16 * master_eps(precision); }

constexpr int most_gated_curve_steps = 5;
/// For copies of a parameter whose gradients differ by rounding, from the length of the way that it has come.
constexpr double drift_tolerance(double travelled) { return travelled / 100; }

/// For the L2 norm of a gradient that is summed from this many pieces.
inline double gradient_floor(double working_eps, double pieces) {
  return 4 * working_eps * (working_eps > fp32_eps ? 1 : std::sqrt(pieces));
}

/// error ÷ tolerance, where no error uses nothing of even a zero tolerance.
inline double share(double error, double tolerance) { return error == 0 ? 0 : error / tolerance; }

/// The most that a baseline which is `error` from the oracle may be, to serve as a yardstick.
double baseline_limit(const Evidence& evidence, double error);

/// What PyTorch's own norm() may add to the relative error of the norm of these gradients. On a CPU it sums a tensor
/// in one run, and loses 81 eps at a million elements.
double norm_allowance(const Tensors& gradients, Precision precision);
double loss_tolerance(const Evidence& evidence);
double curve_tolerance(Precision precision, double loss, double token_gap);
/// For each element.
at::Tensor update_tolerance(Precision precision, const at::Tensor& parameter, double lr);

/// The shares of their tolerance that the errors of a script's update use. Its optimizer is not known, so the longest
/// move in the `right` update stands for the learning rate, and the `nudged` runs' updates show its own sensitivity.
at::Tensor update_shares(const at::Tensor& error, const at::Tensor& parameter, const at::Tensor& right,
                         const std::vector<at::Tensor>& nudged, double eps);

/// How far the subject's gradients are from the oracle's.
struct GradientErrors {
  struct Entry {
    double l2;
    double element;  ///< The largest.
  };

  explicit GradientErrors(const GradientEvidence& evidence);

  std::map<std::string, Entry> tensors;
  double along_oracle = 0;  ///< ⟨subject - oracle, oracle⟩.
};

struct GradientTolerances {
  struct Entry {
    double norm;     ///< Of the oracle's gradient.
    double l2;       ///< For the error's L2 norm.
    double element;  ///< For its largest element.

    /// A wider tolerance could not tell the gradient from half of it.
    bool judged() const { return l2 <= norm / 2; }
    /// NaN if the error has one.
    double used_by(const GradientErrors::Entry& error) const;
  };

  struct Rounding {
    double to_yardstick;  ///< From a rerun's distance.
    double floor;         ///< No relative tolerance is smaller: a rerun can be exact by luck.
    double master_eps;
    /// A gradient that is zero is a sum of terms that cancel. A script's can be that of a parameter that is not used.
    bool zeros_cancel = false;
  };

  /// Each of `reruns` differs from the oracle by rounding alone. The farthest gives the yardstick.
  GradientTolerances(const Tensors& oracle, const std::vector<const Tensors*>& reruns, const Rounding& rounding);
  explicit GradientTolerances(const Evidence& evidence);

  /// But for the oracle's own rounding, as a key bias's gradient is.
  bool is_zero(const Entry& entry) const { return entry.norm < 1e-10 * norm; }
  double scale_used_by(const GradientErrors& errors) const;
  /// The largest share, of a tensor or of the scale. NaN if a gradient has one.
  double used_by(const GradientErrors& errors) const;
  /// With the farthest of this baseline and some further ones as the yardstick. Those past their limit do not count.
  GradientTolerances redrawn(const Evidence& evidence) const;

  std::map<std::string, Entry> tensors;
  double norm = 0;            ///< Of the oracle's whole gradient.
  double baseline_error = 0;  ///< Of the baseline's whole gradient, relative.
  double scale = 0;           ///< For |⟨subject, oracle⟩ / ⟨oracle, oracle⟩ - 1|.
};

}  // namespace isograd::judge
