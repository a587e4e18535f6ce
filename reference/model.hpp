#pragma once

#include <functional>
#include <map>
#include <string>

#include "harness/plan/workload.hpp"
#include "reference/data.hpp"
#include "reference/layers.hpp"
#include "reference/precision.hpp"
#include "reference/store.hpp"

namespace isograd::reference {

/// By canonical name.
using Tensors = std::map<std::string, at::Tensor>;

/// Gives a span of a flattened parameter, on the CPU and in any float type. The caller does not change it.
using Parameters = std::function<at::Tensor(const ParameterSpec&, Range)>;

/// From the seed or the checkpoint. `workload` must outlive it.
Parameters initial_parameters(const Workload& workload);

/// Where, in what pieces and with which roundings a model computes.
struct Setting {
  at::Device device = at::kCPU;
  Chunks chunks = {INT32_MAX, INT32_MAX, INT32_MAX};
  Spill spill = {};
  /// Told of each segment that a walk enters.
  std::function<void(const std::string&)> progress = [](const std::string&) {};
  /// The softmax's sums come from LibTorch's fp32 log_softmax, as in cross_entropy. On a CPU that adds a row up in one
  /// run, which drops the many small terms of a trained model's large vocabulary.
  bool library_softmax = false;
  /// The matrices of products take their bf16 values, whatever the precision of the products is.
  bool bf16_matrices = false;
};

/// The arithmetic of the model's segments on one device, which autograd differentiates. This is what "right" means.
class Model {
 public:
  /// `precision` replaces the workload's, so that one workload can be run as the oracle and as the baseline.
  Model(const Workload& workload, Precision precision, Setting setting = {});

  /// One segment on some whole rows, whose place in the step's flattened batch is `tokens`. Both ends are
  /// [tokens, hidden]. The two tables are the caller's: the embedding takes the rows that were looked up, and the head
  /// gives what the logits are computed from.
  at::Tensor segment(const SegmentSpec& spec, const Tensors& weights, const at::Tensor& x, int step,
                     Range tokens) const;
  /// For some rows of the head's table.
  at::Tensor logits(const at::Tensor& normed, const at::Tensor& table) const;

  at::TensorOptions master() const { return at::dtype(dtypes.master).device(setting.device); }

  Workload workload;
  Architecture architecture;
  Dataset data;
  Dtypes dtypes;
  Setting setting;

 private:
  at::Tensor as_sent(const at::Tensor& x) const;
  at::Tensor norm(const Tensors& weights, const std::string& prefix, const at::Tensor& x) const;
  at::Tensor mix(SegmentKind kind, const std::vector<at::Tensor>& projected) const;

  Core core_;
};

}  // namespace isograd::reference
