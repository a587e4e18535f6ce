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

/// Bf16 and Fp16 multiply in that type. Their master weights, norms, embeddings, routers, residual stream, loss and
/// sums are fp32. Fp8 is Bf16, with the operands of the projections quantised.
enum class Precision { Fp64, Fp32, Bf16, Fp16, Fp8 };

/// Whether it works in a narrower type than that of its master weights.
constexpr bool is_mixed(Precision precision) { return precision > Precision::Fp32; }
constexpr bool works_in_bf16(Precision precision) {
  return precision == Precision::Bf16 || precision == Precision::Fp8;
}
inline int64_t master_bytes(Precision precision) { return precision == Precision::Fp64 ? 8 : 4; }
inline int64_t working_bytes(Precision precision) { return is_mixed(precision) ? 2 : master_bytes(precision); }

/// Dynamic loss scaling, by the rule of torch.amp.GradScaler.
struct LossScaler {
  double scale = 1;
  int growth_interval = 0;  ///< 0 if the loss is not scaled.
  int clean_steps = 0;

  bool is_on() const { return growth_interval > 0; }
  void advance(bool is_skipped) {
    clean_steps = is_skipped ? 0 : clean_steps + 1;
    if (is_skipped) scale /= 2;
    if (!is_on() || clean_steps < growth_interval) return;
    scale *= 2;
    clean_steps = 0;
  }
};

/// Muon updates the projections, and leaves all else to AdamW.
enum class OptimizerKind { AdamW, Sgd, Muon };

struct OptimizerSettings {
  static constexpr double beta1 = 0.9;
  static constexpr double beta2 = 0.95;
  static constexpr double epsilon = 1e-8;
  static constexpr double muon_momentum = 0.95;

  OptimizerKind kind = OptimizerKind::AdamW;
  double lr = 0;            ///< The peak of the schedule.
  double weight_decay = 0;  ///< On matrices and embeddings only.
  double momentum = 0;      ///< SGD's.
  double clip_norm = 0;     ///< 0 for no clipping.

  /// Rises for four steps, then falls with the inverse square root: no two steps in a row share a rate.
  double lr_at(int step) const { return lr * (step < 4 ? (step + 5) / 8.0 : std::sqrt(4.0 / (step + 1))); }
  bool orthogonalises(const ParameterSpec& parameter) const {
    return kind == OptimizerKind::Muon && parameter.role == Role::Projection;
  }
  int state_tensors(bool is_orthogonalised = false) const {
    if (kind == OptimizerKind::Sgd) return static_cast<int>(momentum > 0);
    return is_orthogonalised ? 1 : 2;
  }
};

/// What is trained, apart from how it is spread over ranks. Equal workloads give equal numbers, up to rounding.
struct Workload {
  ModelDims model;
  std::shared_ptr<const Checkpoint> checkpoint;  ///< Null for seeded weights.
  Precision precision = Precision::Fp32;
  /// All weights are gathered in bf16, and activations and their gradients travel in it.
  bool bf16_messages = false;
  OptimizerSettings optimizer;
  LossScaler scaler;  ///< Before the first step.
  /// At this step, the first element of the first trained parameter's gradient is set to infinity, so that all ranks
  /// must skip a step whose overflow only some can see. -1 for never.
  int overflow_step = -1;
  int64_t batch = 0;  ///< Rows in the global batch.
  int64_t seq_len = 0;
  uint64_t seed = 0;
  std::string text_file;  ///< Read as bytes. With neither this nor the next, tokens are synthetic.
  std::shared_ptr<const TokenFile> token_file;
  bool packing = false;  ///< A row holds several documents, which do not attend to each other.
  double dropout = 0;
  Strings freeze;  ///< Globs over parameter names.

  bool balances() const { return model.has_experts() && model.experts.balance > 0; }
  bool quantises(const ParameterSpec& parameter) const {
    return precision == Precision::Fp8 && parameter.role == Role::Projection;
  }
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
