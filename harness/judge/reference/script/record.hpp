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
  int steps = 0;
  std::string precision;
  Strings accept;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(world_size, steps, precision);
    ISOGRAD_OPTIONAL_FIELDS(accept);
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

/// One rank's step.
struct Record {
  std::vector<Pass> passes;
  std::vector<Sums> outputs;  ///< In the order in which the modules end.
  std::vector<Sums> buffers;
  std::vector<int> peers;              ///< Ranks with which it splits tensors, and so may share samples.
  std::map<std::string, int> degrees;  ///< Of the parallelisms that were seen, by name.
  std::vector<Strings> tied;
  std::map<std::string, Json> settings;  ///< The optimizer's, for each parameter.
  Strings batchnorms;                    ///< That use the batch's own statistics, or would.
  int backward_calls = 0;
  bool clips = false;
  bool dropout = false;
  bool random = false;    ///< The forward pass drew random numbers.
  bool rescaled = false;  ///< The script changed its gradients by hand after backward.

  static void fields(auto& self, auto& field) {
    ISOGRAD_OPTIONAL_FIELDS(passes, outputs, buffers, peers, degrees, tied, settings, batchnorms, backward_calls, clips,
                            dropout, random, rescaled);
  }
};

}  // namespace isograd::judge::script
