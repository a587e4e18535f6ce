#pragma once

#include "harness/plan/model.hpp"
#include "harness/support/files.hpp"

namespace isograd {

struct HfConfig {
  ModelDims dims;
  int64_t window = 0;  ///< Of sliding attention, which is plain attention for rows up to this length. 0 for none.
};

/// Reads a Hugging Face config.json, with transformers' defaults. Throws UsageError, which names any architecture or
/// option that isograd does not compute.
HfConfig read_hf_config(const fs::path& path);

}  // namespace isograd
