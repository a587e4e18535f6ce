#pragma once

#include <cmath>

#include "harness/support/fields.hpp"

// What the ranks of an audit write. harness/python/isograd/audit/ makes the same, and sums.py there defines Sums.

namespace isograd::judge::audit {

/// Four signed sums of a tensor's elements, and a fifth number. Empty if they were not taken.
using Sums = std::vector<double>;
constexpr size_t signs = 4;

/// Estimates the norm of a - factor × b.
inline double distance(const Sums& a, const Sums& b, double factor = 1) {
  double squares = 0;
  for (size_t i = 0; i < signs; ++i) squares += std::pow(a.at(i) - factor * b.at(i), 2);
  return std::sqrt(squares / signs);
}
/// Where the fifth is the sum of the squares.
inline double norm_of(const Sums& sums) { return std::sqrt(sums.at(signs)); }
inline void add_to(Sums& total, const Sums& part) {
  total.resize(signs + 1);
  for (size_t i = 0; i < part.size(); ++i) total.at(i) += part[i];
}

/// A rank's part of a tensor.
struct Part {
  std::string name;
  std::string part;  ///< Equal for the same elements, and empty for all of them.
  int64_t elements = 0;
  int64_t whole = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, part, elements, whole); }
};

struct Piece : Part {
  Sums parameter;  ///< Before the update.
  // The gradient, in the order of these moments.
  Sums reduced;  ///< After the last backward pass.
  Sums given;    ///< To a clipping function.
  Sums clipped;
  Sums applied;  ///< What the optimizer gets.
  double gradient_eps = 0;
  std::optional<double> rough_norm;  ///< PyTorch's own, of `given`.
  std::optional<size_t> clip;        ///< Which of the step's calls clipped it by a norm.
  std::optional<int> optimizer;
  std::optional<size_t> group;
  std::optional<double> count;  ///< The optimizer's count of its steps.
  bool is_constant = false;
  bool is_shard = false;  ///< An optimizer has it in a parameter's place.
  bool is_frozen = false;
  bool is_embedding = false;
  bool is_unfollowed = false;  ///< Its gradient is not made of the sources alone.

  bool has_gradient() const { return !applied.empty() && norm_of(applied) > 0; }

  static void fields(auto& self, auto& field) {
    Part::fields(self, field);
    ISOGRAD_OPTIONAL_FIELDS(parameter, reduced, given, clipped, applied, gradient_eps, rough_norm, clip, optimizer,
                            group, count, is_constant, is_shard, is_frozen, is_embedding, is_unfollowed);
  }
};

/// What autograd brought to a parameter on one rank, before any reduction.
struct Source : Part {
  Sums sums;  ///< The fifth adds up the contributions' norms.
  Sums last;  ///< Of the last of several backward passes.
  int count = 0;
  double eps = 0;

  static void fields(auto& self, auto& field) {
    Part::fields(self, field);
    ISOGRAD_FIELDS(sums, count, eps);
    ISOGRAD_OPTIONAL_FIELDS(last);
  }
};

struct Clip {
  double limit = 0;
  bool is_whole = false;  ///< All its gradients are among the pieces.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(limit, is_whole); }
};

/// The sampled element that is farthest from its optimizer's rule.
struct Move {
  std::string name;
  double eps = 0;
  double value = 0;
  double move = 0;
  double right_move = 0;
  double longest = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, eps, value, move, right_move, longest); }
};

/// A buffer, an activation that a group of ranks holds copies of, or the noise that a line of the script draws.
struct Values {
  std::string name;
  Sums sums;
  int group = 0;
  bool is_inside = false;  ///< The model.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(name, sums);
    ISOGRAD_OPTIONAL_FIELDS(group, is_inside);
  }
};

/// How far a module's tensor is from what it should be.
struct Miss {
  std::string name;
  double error = 0;
  double size = 1;
  int64_t terms = 1;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(name, error);
    ISOGRAD_OPTIONAL_FIELDS(size, terms);
  }
};

struct ChangedState {
  std::string name;
  std::string key;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, key); }
};

/// One checked step of one rank.
struct StepRecord {
  int step = 0;
  int level = 0;  ///< The higher, the likelier that all ranks have checked it.
  bool is_taken = false;
  bool is_skipped = false;
  std::vector<int64_t> inputs;  ///< A digest for each forward pass.
  std::optional<int64_t> batch;
  int64_t samples = 0;
  int lost_passes = 0;
  int backward_calls = 0;
  std::vector<int> peers;  ///< To which it sends, or from which it receives, outside the model.
  bool draws = false;
  bool redraws = false;    ///< Backward has moved the generator on.
  bool gathers = false;    ///< In the model's forward pass.
  bool exchanges = false;  ///< Any other collective there.
  bool communicates = false;
  std::vector<Piece> pieces;
  std::vector<Source> sources;
  std::vector<Clip> clips;
  std::vector<Json> groups;  ///< The optimizers' settings.
  std::vector<Move> updates;
  std::vector<Values> buffers;
  std::vector<Values> copies;
  std::vector<Values> noise;
  std::optional<Miss> product;
  std::optional<Miss> recomputed;
  std::optional<ChangedState> changed_state;
  double loss = 0;
  double reduction_eps = 0;  ///< Of the coarsest type that it has summed over ranks.
  std::optional<double> loss_scale;
  std::optional<double> clipped_at_scale;
  std::optional<double> faded;
  std::optional<std::string> not_zeroed;
  std::optional<std::string> unused_by_model;
  std::optional<std::string> unknown_rule;
  std::optional<std::string> compression;
  std::string layout;
  std::string precision;
  std::string backend;
  std::string device;
  std::optional<std::string> device_uuid;
  int gpus = 0;  ///< That it can see.
  std::map<std::string, int> degrees;

  /// Whether its forward pass needs other ranks' activations.
  bool splits_model() const { return exchanges || (gathers && !degrees.contains("fsdp")); }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(step, level, is_taken, inputs, samples, pieces, sources, groups, layout, precision, backend, device);
    ISOGRAD_OPTIONAL_FIELDS(is_skipped, batch, lost_passes, backward_calls, peers, draws, redraws, gathers, exchanges,
                            communicates, clips, updates, buffers, copies, noise, product, recomputed, changed_state,
                            loss, reduction_eps, loss_scale, clipped_at_scale, faded, not_zeroed, unused_by_model,
                            unknown_rule, compression, device_uuid, gpus, degrees);
  }
};

struct StatePiece : Part {
  std::string state;  ///< "parameter", or an optimizer's key.
  Sums sums;
  std::optional<double> count;

  static void fields(auto& self, auto& field) {
    Part::fields(self, field);
    ISOGRAD_FIELDS(state, sums, count);
  }
};

/// At a save, or before the first update after a start or a load.
struct StateRecord {
  int step = 0;
  std::vector<StatePiece> pieces;  ///< Empty for a save that was not recorded.
  int64_t batches = 0;             ///< Of the epoch so far, or 0 at its end.
  bool has_optimizer = false;      ///< An optimizer's state was loaded.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(step);
    ISOGRAD_OPTIONAL_FIELDS(pieces, batches, has_optimizer);
  }
};

struct EpochRecord {
  int step = 0;
  std::string loader;
  std::optional<int64_t> order;  ///< A digest of its first indices, if it shuffles.
  int64_t passed = 0;            ///< The batches that it gave before training took any.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(step, loader, order, passed); }
};

/// The costs of the steps before `step`, since the last pulse.
struct Pulse {
  int step = 0;
  int steps = 0;
  // Seconds in all.
  double seconds = 0;
  double data = 0;
  double spent = 0;  ///< By isograd.
  std::optional<double> wait;
  // Medians.
  double step_seconds = 0;
  std::optional<double> work_seconds;
  // Bytes.
  double memory = 0;
  double peak = 0;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(step, steps, seconds, data, spent, wait, step_seconds, work_seconds, memory, peak);
  }
};

/// Each file has this, and its `records`.
struct Sender {
  int rank = 0;
  int world_size = 0;
  std::string host;
  std::string launch;   ///< Equal for the ranks of one launch.
  std::string process;  ///< Different for each.
  bool is_restart = false;
  int64_t number = 0;
  std::optional<int> started;  ///< How many ranks the audited command has started, at least.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(rank, world_size, host, launch, process, is_restart, number, started);
  }
};

}  // namespace isograd::judge::audit
