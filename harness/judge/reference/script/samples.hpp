#pragma once

#include "harness/judge/reference/script/runs.hpp"
#include "reports/model/result.hpp"

namespace isograd::judge::script {

/// How the samples of one step of the parallel run stand to those of one process.
struct Samples {
  enum class Relation {
    Same,
    Repeated,  ///< Ranks that should share the batch each read all of it.
    Partial,   ///< They repeat each other, and leave some of it out.
    Unseeded,  ///< The one-process runs differ among themselves.
    Other,
    Unknown,  ///< The model got no tensor.
  };

  explicit Samples(const Step& step);

  Relation relation = Relation::Unknown;
  /// What to tell the user, unless the relation is Same or Unknown.
  Finding finding;
  /// A further input of the model that is not the same in both runs.
  std::optional<std::string> differing_input;
  /// Whether both runs cut the batch into the same passes.
  bool same_passes = false;
};

/// The passes that brought a rank its samples. Later pipeline stages have none.
std::vector<const Pass*> feeding_passes(const RunStep& run, int rank);

}  // namespace isograd::judge::script
