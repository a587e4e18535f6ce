#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "harness/plan/model.hpp"
#include "harness/support/text.hpp"

namespace isograd {

class Checkpoint;
class TokenFile;

/// Bf16 multiplies in bf16. Its master weights, norms, embeddings, residual stream, loss and sums are fp32.
enum class Precision { Fp64, Fp32, Bf16 };

inline int64_t master_bytes(Precision precision) { return precision == Precision::Fp64 ? 8 : 4; }
inline int64_t working_bytes(Precision precision) { return precision == Precision::Bf16 ? 2 : master_bytes(precision); }

enum class OptimizerKind { AdamW, Sgd };

struct OptimizerSettings {
  static constexpr double beta1 = 0.9;
  static constexpr double beta2 = 0.95;
  static constexpr double epsilon = 1e-8;

  OptimizerKind kind = OptimizerKind::AdamW;
  double lr = 0;            ///< The peak of the schedule.
  double weight_decay = 0;  ///< On matrices and embeddings only.
  double momentum = 0;      ///< SGD's.
  double clip_norm = 0;     ///< 0 for no clipping.

  /// Rises for four steps, then falls with the inverse square root: no two steps in a row share a rate.
  double lr_at(int step) const { return lr * (step < 4 ? (step + 5) / 8.0 : std::sqrt(4.0 / (step + 1))); }
  int state_tensors() const { return kind == OptimizerKind::AdamW ? 2 : static_cast<int>(momentum > 0); }
};

/// What is trained, apart from how it is spread over ranks. Equal workloads give equal numbers, up to rounding.
struct Workload {
  ModelDims model;
  std::shared_ptr<const Checkpoint> checkpoint;  ///< Null for seeded weights.
  Precision precision = Precision::Fp32;
  /// All weights are gathered in bf16, and activations and their gradients travel in it.
  bool bf16_messages = false;
  OptimizerSettings optimizer;
  int64_t batch = 0;  ///< Rows in the global batch.
  int64_t seq_len = 0;
  uint64_t seed = 0;
  std::string text_file;  ///< Read as bytes. With neither this nor the next, tokens are synthetic.
  std::shared_ptr<const TokenFile> token_file;
  double dropout = 0;
  Strings freeze;  ///< Globs over parameter names.

  bool trains(const ParameterSpec& parameter) const {
    return std::ranges::none_of(freeze, [&](const std::string& glob) { return glob_matches(glob, parameter.name); });
  }
};

/// How much the reference computes at once.
struct Chunks {
  int64_t rows;        ///< Of the batch.
  int64_t queries;     ///< Of a row, in the oracle's attention.
  int64_t vocabulary;  ///< Rows of the embedding and of the head.
};

}  // namespace isograd
