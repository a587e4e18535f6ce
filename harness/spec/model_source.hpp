#pragma once

#include <memory>

#include "harness/plan/model.hpp"
#include "harness/support/files.hpp"

namespace isograd {

class Checkpoint;

/// What the key "model" names: a preset, a Hugging Face folder, its config.json, or a hub name in the local cache.
struct ModelSource {
  std::string key;  ///< The value that finds it again from any folder.
  ModelPreset preset;
  int64_t window = 0;                                 ///< As in HfConfig.
  std::shared_ptr<const Checkpoint> checkpoint = {};  ///< Null for seeded weights.
};

/// Each is read once in a process. Throws UsageError.
ModelSource find_model(const std::string& given);

/// `given` as a path from a suite's folder, if that is what it is.
std::string model_from(const fs::path& folder, const std::string& given);

}  // namespace isograd
