#pragma once

#include "harness/bench/round.hpp"
#include "harness/judge/rerun.hpp"
#include "harness/judge/spread.hpp"
#include "harness/trace/pieces.hpp"

namespace isograd::judge {

using Names = std::vector<std::string>;

/// A trace, and the case that its header describes.
struct Subject {
  Subject(fs::path folder, trace::Header header);

  /// Step `c.steps` holds the last parameters.
  trace::PieceReader read(int step) const { return {trace::step_folder(folder, step), c.layout_at(step).world_size()}; }
  /// The manifests alone, of a traced step.
  std::vector<trace::Manifest> manifests(int step) const;
  /// For each step of the timed pass, warm-up included, each rank's manifest. Empty if there is no timed pass.
  std::vector<std::vector<trace::Manifest>> timed_steps() const;

  /// In the model's order.
  std::vector<std::string> names(const char* kind) const;
  Tensors assemble(const trace::PieceReader& pieces, const char* kind) const;

  fs::path folder;
  trace::Header header;
  Case c;
  Architecture model;
  /// The plan's traffic and memory, and copies that are equal by construction, are the native engine's alone.
  bool native;
};

/// One step of the subject, beside one device's results from the subject's own parameters.
struct Evidence {
  const Subject& subject;
  Rerun& rerun;
  int step;
  const trace::PieceReader& pieces;
  const Tensors& parameters;
  Outcome oracle;
  Outcome baseline;
  Tensors gradients = {};

  Spread spread() const { return {subject.c.workload, layout()}; }
  const Layout& layout() const { return subject.c.layout_at(step); }
  Precision precision() const { return subject.c.workload.precision; }
};

/// Another way of weighing the batch, with the gradients that one device gets from it.
struct Rival {
  std::string code;
  std::string message;
  std::function<Tensors()> gradients;
};

/// One step's gradients beside one device's, whatever the model.
struct GradientEvidence {
  int step;
  const trace::PieceReader& pieces;
  const char* kind;
  Names names;  ///< In the model's order.
  const Tensors& gradients;
  const Tensors& oracle;
  Spread spread;
  std::function<std::vector<Rival>()> rivals;
  bool loss_is_right;  ///< False if that is not known.
};

inline std::string piece_key(const char* kind, const std::string& name) { return kind + ("/" + name); }

/// Token-weighted. Ranks that repeat each other's rows, as tp ranks do, cancel out.
double global_loss(const std::vector<trace::Manifest>& manifests);

/// The ranks whose pieces of a tensor hold an element for which `marked` is true.
std::vector<int> ranks_holding(const trace::PieceReader& pieces, const std::string& key, const at::Tensor& marked);

inline double l2(const at::Tensor& tensor) { return at::linalg_vector_norm(tensor.to(at::kDouble)).item<double>(); }
inline double inner_product(const at::Tensor& a, const at::Tensor& b) {
  return at::dot(a.flatten().to(at::kDouble), b.flatten().to(at::kDouble)).item<double>();
}

}  // namespace isograd::judge
