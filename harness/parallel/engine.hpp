#pragma once

#include <memory>
#include <optional>

#include "harness/comm/communicator.hpp"
#include "harness/parallel/policies.hpp"
#include "harness/plan/rank_plan.hpp"

namespace isograd {

enum class StateKind { Parameter, Gradient, FirstMoment, SecondMoment };

/// The part of one tensor that this rank updates: `range` of the flattened `box`.
struct Shard {
  const ParameterSpec* parameter;
  Box box;
  Range range;
  at::Tensor values;  ///< A flat view of the engine's own memory, in the master dtype.
  bool primary;       ///< True on exactly one of the ranks that hold this part.
};

struct StepTotals {
  double loss_sum = 0;  ///< Over `loss_tokens`. Both are 0 on a stage without the head.
  int64_t loss_tokens = 0;
  int64_t tokens = 0;  ///< Positions that this rank computed.
  std::vector<Range> rows;
  std::vector<Range> positions;  ///< Of each row. Empty for all.
  std::optional<double> grad_norm;
  std::optional<double> lr;
  std::optional<double> loss_scale;
  bool is_skipped = false;
};

/// What a checkpoint holds beside tensors.
struct Progress {
  int updates = 0;
  LossScaler scaler;
};

/// What a rank chose where rounding can flip a choice, under the names of docs/trace.md.
using Choices = std::map<std::string, at::Tensor>;

struct StateBytes {
  int64_t parameters = 0;
  int64_t gradients = 0;
  int64_t optimizer = 0;
};

/// One rank's part in training. A step is compute_gradients, then update, on all ranks together.
class Engine {
 public:
  virtual ~Engine() = default;

  /// Afterwards the gradient shards are reduced, and not yet clipped.
  virtual void compute_gradients(int step) = 0;
  virtual void update(int step) = 0;
  /// Of the latest step. Waits for the device.
  virtual StepTotals totals() = 0;

  virtual std::vector<Shard> shards(StateKind kind) = 0;
  /// Of the latest step. Each step's can be taken once.
  virtual Choices take_choices() = 0;
  virtual Progress progress() const = 0;
  /// Goes on from a checkpoint, once its values are in the shards.
  virtual void resume(const Progress& progress) = 0;
  /// The size of the storage held now.
  virtual StateBytes state_bytes() const = 0;
};

struct EngineSetup {
  Workload workload;
  RankPlan plan;
  CommunicatorPtr world;
  at::Device device = at::kCPU;
  bool plain_kernels = false;
  bool keeps_operands = false;  ///< Those of fp8 products, among the choices.
  std::shared_ptr<Policies> policies = std::make_shared<Policies>();
  /// Called before each instruction, for a timeline. It may be empty.
  std::function<void(const Instruction&)> on_instruction = {};
};

std::unique_ptr<Engine> make_native_engine(EngineSetup setup);

}  // namespace isograd
