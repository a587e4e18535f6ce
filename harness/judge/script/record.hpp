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
  std::vector<std::string> accept;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("world_size", self.world_size);
    field("steps", self.steps);
    field("precision", self.precision);
    field("accept", self.accept, may_be_absent);
  }
};

using Digests = std::vector<uint64_t>;

/// One tensor that the model was given.
struct Input {
  std::string name;
  /// A digest for each index of its first dim, and of its second, since either may count the samples.
  std::vector<Digests> views;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("name", self.name);
    field("views", self.views);
  }
};

/// One call of the model that backward went through.
struct Pass {
  std::vector<Input> inputs;
  bool derived = false;         ///< Its first input needs a gradient, as a later pipeline stage's does.
  bool discarded = false;       ///< zero_grad() came between it and the step.
  std::vector<double> weights;  ///< For each sample, the norm of the gradient of the model's output.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("inputs", self.inputs);
    field("derived", self.derived, may_be_absent);
    field("discarded", self.discarded, may_be_absent);
    field("weights", self.weights, may_be_absent);
  }
};

/// Sums over a module's outputs in one step, or over a buffer.
struct Sums {
  std::string name;
  int64_t elements = 0;
  double squares = 0;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("name", self.name);
    field("elements", self.elements);
    field("squares", self.squares);
  }
};

/// One rank's step.
struct Record {
  std::vector<Pass> passes;
  std::vector<Sums> outputs;  ///< In the order in which the modules end.
  std::vector<Sums> buffers;
  std::vector<int> peers;              ///< Ranks with which it splits tensors, and so may share samples.
  std::map<std::string, int> degrees;  ///< Of the parallelisms that were seen, by name.
  std::vector<std::vector<std::string>> tied;
  std::map<std::string, Json> settings;  ///< The optimizer's, for each parameter.
  std::vector<std::string> batchnorms;   ///< That use the batch's own statistics, or would.
  int backward_calls = 0;
  bool clips = false;
  bool dropout = false;
  bool random = false;    ///< The forward pass drew random numbers.
  bool rescaled = false;  ///< The script changed its gradients by hand after backward.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("passes", self.passes, may_be_absent);
    field("outputs", self.outputs, may_be_absent);
    field("buffers", self.buffers, may_be_absent);
    field("peers", self.peers, may_be_absent);
    field("degrees", self.degrees, may_be_absent);
    field("tied", self.tied, may_be_absent);
    field("settings", self.settings, may_be_absent);
    field("batchnorms", self.batchnorms, may_be_absent);
    field("backward_calls", self.backward_calls, may_be_absent);
    field("clips", self.clips, may_be_absent);
    field("dropout", self.dropout, may_be_absent);
    field("random", self.random, may_be_absent);
    field("rescaled", self.rescaled, may_be_absent);
  }
};

}  // namespace isograd::judge::script
