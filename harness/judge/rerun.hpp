#pragma once

#include <ATen/ATen.h>

#include <map>
#include <memory>

#include "harness/plan/case.hpp"

namespace isograd::judge {

/// By canonical name, on the CPU.
using Tensors = std::map<std::string, at::Tensor>;

/// One device's result on a step's global batch.
struct Outcome {
  at::Tensor token_losses;  ///< [rows, positions], fp64; 0 where a token does not count.
  std::vector<int64_t> row_tokens;
  Tensors gradients;

  int64_t tokens(Range rows) const {
    return std::accumulate(row_tokens.begin() + rows.begin, row_tokens.begin() + rows.end, int64_t{0});
  }
  int64_t tokens() const { return tokens({0, std::ssize(row_tokens)}); }
  double loss_sum(Range rows) const { return token_losses.narrow(0, rows.begin, rows.size()).sum().item<double>(); }
  double loss() const { return token_losses.sum().item<double>() / static_cast<double>(tokens()); }
};

/// One device training on its own, from the same start as the subject.
struct FreeRun {
  std::vector<double> losses;      ///< The oracle's.
  std::vector<double> token_gaps;  ///< The RMS gap between the baseline's and the oracle's token losses.
  double first_batch_at_end = 0;   ///< The first batch's loss after the case's last step.
};

/// A way in which an update can differ from the right one.
struct UpdateVariant {
  bool decay_swapped = false;
  int count_shift = 0;
  int lr_shift = 0;
};

/// All that the judge knows of what is right. The oracle and the baseline may be called at the same time.
class Rerun {
 public:
  virtual ~Rerun() = default;

  virtual Tensors initial_parameters() = 0;
  /// In fp64. With `row_weights`, the gradient of each row's summed loss times its weight.
  virtual Outcome oracle(const Tensors& parameters, int step, const std::vector<double>& row_weights) = 0;
  virtual Outcome oracle_losses(const Tensors& parameters, int step) = 0;
  /// In the subject's precision and on its kind of device; in fp32 for an fp64 subject.
  virtual Outcome baseline(const Tensors& parameters, int step) = 0;
  /// Gaps are given for the first `gated` steps.
  virtual FreeRun free_run(int steps, int gated) = 0;

  /// Takes one tensor's unclipped gradient into the optimizer's state. Once for each tensor and step, in order.
  virtual void absorb(const std::string& name, const at::Tensor& parameter, const at::Tensor& gradient,
                      double norm) = 0;
  /// The tensor after the step that was absorbed last, in fp64.
  virtual at::Tensor updated(const std::string& name, const at::Tensor& parameter, int step,
                             const UpdateVariant& variant) = 0;
};

std::unique_ptr<Rerun> make_reference_rerun(const Case& c, at::Device subject_device);

}  // namespace isograd::judge
