#pragma once

#include "harness/support/fields.hpp"

// What a script's trace holds under "script", in its header and in each manifest. docs/trace.md describes it.
namespace isograd::judge::script {

/// The gradient that the optimizer got, where clipping came between it and `gradient`.
constexpr const char* applied_kind = "applied";
/// In a one-process run: what a step added to a parameter.
constexpr const char* update_kind = "update";

struct Run {
  int world_size = 0;
  int at = 0;  ///< The first step that is judged.
  int steps = 0;
  std::string precision;
  Strings accept;
  Strings as_split;  ///< The differences that the one-process runs imitate, by their findings.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(world_size, steps, precision);
    ISOGRAD_OPTIONAL_FIELDS(at, accept, as_split);
  }
};

using Digests = std::vector<uint64_t>;

/// One tensor that the model was given.
struct Input {
  std::string name;
  /// A digest for each index of its first dim, and of its second, since either may count the samples.
  std::vector<Digests> views;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, views); }
};

/// One call of the model that backward went through.
struct Pass {
  std::vector<Input> inputs;
  bool derived = false;         ///< Its first input needs a gradient, as a later pipeline stage's does.
  bool discarded = false;       ///< zero_grad() came between it and the step.
  std::vector<double> weights;  ///< For each sample, the norm of the gradient of the model's output.

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(inputs);
    ISOGRAD_OPTIONAL_FIELDS(derived, discarded, weights);
  }
};

/// Sums over a module's outputs in one step, or over a buffer.
struct Sums {
  std::string name;
  int64_t elements = 0;
  double squares = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, elements, squares); }
};

/// What came of recording the ranks' data and noise, or of replaying them.
struct Replay {
  std::optional<std::string> redrawn;       ///< A module whose recomputation drew other masks.
  std::optional<std::string> shared_noise;  ///< Where all ranks drew the same for different samples.
  std::optional<std::string> shared_masks;  ///< The same, of a module.
  bool loaded = false;                      ///< One process got the batches of the ranks' loaders.
  bool fed = false;                         ///< Its model's inputs were overwritten.
  bool has_labels = false;                  ///< So was all else that its loss depends on, as far as can be seen.
  bool in_turns = false;
  bool grown = false;  ///< Its batch was larger than the script would have made it.

  static void fields(auto& self, auto& field) {
    ISOGRAD_OPTIONAL_FIELDS(redrawn, shared_noise, shared_masks, loaded, fed, has_labels, in_turns, grown);
  }
};

/// How a step moved a moving average: sums over some elements of its move, of its way to the new parameters, of their
/// product, and of itself.
struct Average {
  std::string name;
  double moved = 0;
  double way = 0;
  double along = 0;
  double size = 0;
  double eps = 0;
  bool is_shard = false;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, moved, way, along, size, eps, is_shard); }
};

/// Of a whole piece of the kind `update`, where only some of its elements were written.
struct UpdateSummary {
  double longest = 0;
  double norm = 0;
  double error = 0;  ///< The norm of its difference from the parallel run's.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(longest, norm, error); }
};

/// One rank's step.
struct Record {
  std::vector<Pass> passes;
  std::vector<Sums> outputs;  ///< In the order in which the modules end.
  std::vector<Sums> buffers;
  std::vector<Average> averages;
  Strings unused_averages;             ///< Parameters that are moving averages, and that no forward pass has read.
  Strings own_state;                   ///< Parameters whose optimizer's state could not be handed on after this step.
  std::vector<int> peers;              ///< Ranks with which it splits tensors, and so may share samples.
  std::map<std::string, int> degrees;  ///< Of the parallelisms that were seen, by name.
  std::vector<Strings> tied;
  std::map<std::string, Json> settings;  ///< The optimizer's, for each parameter.
  Strings batchnorms;                    ///< That use the batch's own statistics, or would.
  int backward_calls = 0;
  bool clips = false;
  double norm_error = 0;  ///< Of PyTorch's own norm of its flat gradients, relative to it.
  bool dropout = false;
  bool random = false;    ///< The forward pass drew random numbers that were not replayed.
  bool rescaled = false;  ///< The script changed its gradients by hand after backward.
  Replay replay;
  std::optional<double> factor_by_hand;        ///< By which it multiplied them, where that is no count.
  std::optional<double> faded;                 ///< Stored gradients were divided by this between two backward passes.
  std::optional<double> clipped_at_scale;      ///< They were clipped while they carried this loss scale.
  std::optional<std::string> unused_by_model;  ///< A trained parameter, where an optimizer has only others.
  std::optional<double> lr_factor;             ///< The parallel run's learning rate over this one's, if it is a degree.
  bool takes_schedule = false;                 ///< The step used the parallel run's learning rate.
  std::map<std::string, std::string> coarse_updates;  ///< The precision in which a parameter's optimizer computes.

  static void fields(auto& self, auto& field) {
    ISOGRAD_OPTIONAL_FIELDS(passes, outputs, buffers, peers, degrees, tied, settings, batchnorms, backward_calls, clips,
                            dropout, random, rescaled, replay, factor_by_hand, faded, clipped_at_scale, unused_by_model,
                            lr_factor, takes_schedule, coarse_updates, averages, unused_averages, own_state,
                            norm_error);
  }
};

}  // namespace isograd::judge::script
