#pragma once

#include <map>
#include <string>

#include "reference/data.hpp"
#include "reference/layers.hpp"
#include "reference/precision.hpp"

namespace isograd::reference {

/// By canonical name.
using Tensors = std::map<std::string, at::Tensor>;

/// fp32, on the CPU.
Tensors initial_parameters(const Workload& workload);

struct Evaluation {
  at::Tensor token_losses;  ///< [batch, seq_len], fp64, on the CPU; 0 where a target is ignored.
  int64_t tokens = 0;       ///< Those that count to the loss.
  Tensors gradients;        ///< Of the trained parameters, in the master dtype, on the CPU.

  double loss() const { return token_losses.sum().item<double>() / static_cast<double>(tokens); }
};

/// The whole model on one device, differentiated by autograd. This is what "right" means.
class Model {
 public:
  /// `precision` replaces the workload's, so that one workload can be run as the oracle and as the baseline.
  Model(const Workload& workload, Precision precision, at::Device device);

  /// [batch × seq_len, vocab]. `step` chooses the dropout masks.
  at::Tensor logits(const Tensors& parameters, const at::Tensor& inputs, int step) const;

  /// The losses of a step's global batch.
  Evaluation losses(const Tensors& parameters, int step) const;

  /// The losses, and the gradient of their mean. With `row_weights`, of each row's summed loss times its weight.
  Evaluation differentiate(const Tensors& parameters, int step, const std::vector<double>& row_weights = {}) const;

 private:
  at::Tensor token_losses(const Tensors& parameters, int step) const;
  Evaluation summarise(const at::Tensor& token_losses, int step) const;
  Tensors placed(const Tensors& parameters) const;
  at::Tensor norm(const Tensors& parameters, const std::string& prefix, const at::Tensor& x) const;
  at::Tensor dropout(const at::Tensor& x, const std::string& site, int step) const;

  Workload workload_;
  Architecture architecture_;
  Dataset data_;
  Dtypes dtypes_;
  at::Device device_;
  Core core_;
};

}  // namespace isograd::reference
