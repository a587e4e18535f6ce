#pragma once

#include <functional>
#include <map>
#include <string>

#include "harness/plan/workload.hpp"
#include "reference/anchors.hpp"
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
  std::optional<Precision> orthogonalises_in = {};  ///< Muon's, if that is not the model's.
};

/// Some whole rows of a step, with all that a segment needs beside its input.
struct Rows {
  int step;
  Range tokens;          ///< In the step's flattened batch.
  at::Tensor positions;  ///< [tokens]
  at::Tensor starts;     ///< [rows, seq_len]
  at::Tensor emphasis;   ///< [tokens, 1]: the loss scale, times what a hypothesis makes of the row's weight.
  const Anchors* anchors;
  std::map<std::string, Routing>* routings;  ///< Forward fills them in, and backward goes by them.
};

/// The arithmetic of the model's segments on one device, which autograd differentiates. This is what "right" means.
class Model {
 public:
  /// `precision` replaces the workload's, so that one workload can be run as the oracle and as the baseline.
  Model(const Workload& workload, Precision precision, Setting setting = {});

  /// Both ends are [tokens, hidden]. The two tables are the caller's: the embedding takes the rows that were looked up,
  /// and the head gives what the logits are computed from.
  at::Tensor segment(const SegmentSpec& spec, const Tensors& weights, const at::Tensor& x, const Rows& rows) const;
  /// For some rows of the head's table.
  at::Tensor logits(const at::Tensor& normed, const at::Tensor& table) const;

  at::TensorOptions master() const { return at::dtype(dtypes.master).device(setting.device); }

  Workload workload;
  Architecture architecture;
  Dataset data;
  Dtypes dtypes;
  Setting setting;
  bool quantises;

 private:
  at::Tensor as_sent(const at::Tensor& x) const;
  at::Tensor norm(const Tensors& weights, const std::string& prefix, const at::Tensor& x) const;
  /// `tokens` are those of x's rows, on the CPU.
  std::vector<at::Tensor> project(const Tensors& weights, const Strings& names, const at::Tensor& x,
                                  const at::Tensor& tokens, const Anchors& anchors) const;
  at::Tensor attend(const SegmentSpec& spec, const Tensors& weights, std::vector<at::Tensor> projected,
                    const Rows& rows) const;
  /// The weights of each token's experts, which it notes in the routing.
  at::Tensor route(const SegmentSpec& spec, const at::Tensor& logits, const Rows& rows) const;
  at::Tensor mixture(const SegmentSpec& spec, const Tensors& weights, const at::Tensor& normed, const Rows& rows) const;

  Core core_;
};

}  // namespace isograd::reference
