#pragma once

#include "harness/judge/reference/model/subject.hpp"
#include "reference/anchors.hpp"

namespace isograd::judge::model {

/// What the subject chose in one step where rounding can flip a choice. Throws trace::Damaged.
struct Choices {
  Choices(const Subject& subject, int step, const Manifests& manifests, bool timed = false);

  std::map<int, trace::SafetensorsFile> files;  ///< Of the ranks that wrote one.
  reference::Anchors anchors;                   ///< Without fp8's operands.
  /// The first layer in which ranks chose differently for one token, and those ranks.
  std::optional<std::pair<std::string, std::set<int>>> dispute;

 private:
  void read_experts(const Workload& workload, const std::string& prefix);
};

/// A tensor of a rank's file, which must have this dtype and shape. -1 allows any size.
at::Tensor read_choice(const trace::SafetensorsFile& file, const std::string& name, at::ScalarType dtype,
                       const Shape& shape);
/// A list of tokens, which must all be in the batch.
at::Tensor read_tokens(const trace::SafetensorsFile& file, const std::string& name, const Workload& workload);

/// Equal for anchors that lead to the same step.
std::string fingerprint(const reference::Anchors& anchors);

}  // namespace isograd::judge::model
