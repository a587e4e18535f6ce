#pragma once

#include <mutex>

#include "harness/plan/model.hpp"
#include "harness/support/safetensors.hpp"

namespace isograd {

/// Where each of a model's parameters lies in a Hugging Face folder's safetensors files.
class Checkpoint {
 public:
  struct Stored {
    fs::path file;
    SafetensorsEntry entry;
    bool transposed = false;   ///< GPT-2 keeps a layer's matrices as [inputs, outputs].
    int64_t first_output = 0;  ///< It also keeps q, k and v in one tensor.
  };

  /// The folder's weight files. Empty if it has no weights at all. Throws UsageError if they are of another format.
  static std::vector<fs::path> files_in(const fs::path& folder);

  /// Reads the headers. Throws UsageError unless the files hold just this model's parameters.
  Checkpoint(const std::vector<fs::path>& files, const ModelDims& dims);

  const Stored& locate(const std::string& parameter) const { return parameters_.at(parameter); }
  /// A hash of the values, whatever files they are spread over. The first call reads them all.
  uint64_t identity() const;

 private:
  std::map<std::string, Stored> parameters_;
  mutable std::once_flag hashed_;
  mutable uint64_t identity_ = 0;
};

}  // namespace isograd
