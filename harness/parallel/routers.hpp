#pragma once

#include "harness/parallel/context.hpp"
#include "harness/parallel/pass.hpp"

namespace isograd {

/// The routers' choices in one step, and the balancing loss that depends on all of them.
class Routers {
 public:
  explicit Routers(const Context& context) : context_(context) {}

  void begin_step();
  /// [tokens, top_k]. A token's experts are chosen once, however often a survey or recomputation passes it through.
  at::Tensor choose(const SegmentSpec& segment, const Pass& pass, const at::Tensor& logits);
  /// Starts to sum the experts' counts over the batch. All tokens must have been routed.
  void count();
  /// This rank's part of the balancing loss's gradient for each token's probabilities: [experts].
  at::Tensor slopes(const SegmentSpec& segment, const Pass& pass) const;

  void hand_over(Choices& choices);

 private:
  at::Tensor balanced_counts(const SegmentSpec& segment) const;

  const Context& context_;
  std::map<std::string, std::map<int, at::Tensor>> chosen_;  ///< By segment and pass.
  std::map<int, at::Tensor> tokens_;                         ///< By pass.
  at::Tensor own_counts_;                                    ///< [layers, experts]
  at::Tensor counts_;
  Handle counting_;
};

}  // namespace isograd
