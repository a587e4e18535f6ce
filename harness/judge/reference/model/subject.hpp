#pragma once

#include "harness/bench/round.hpp"
#include "harness/judge/evidence.hpp"

namespace isograd::judge {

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
  Strings names(const char* kind) const;
  const ParameterSpec& parameter(const std::string& name) const { return model.parameters[indices_.at(name)]; }
  bool may_have_lossy_softmax() const { return c.may_have_lossy_softmax(header.device == "cpu"); }

  fs::path folder;
  trace::Header header;
  Case c;
  Architecture model;

 private:
  std::map<std::string, size_t> indices_;
};

/// Token-weighted. Ranks that repeat each other's rows, as tp ranks do, cancel out.
double global_loss(const std::vector<trace::Manifest>& manifests);

}  // namespace isograd::judge
