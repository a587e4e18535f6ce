#pragma once

#include <ATen/ATen.h>

#include <map>

#include "harness/support/files.hpp"
#include "harness/support/range.hpp"

namespace isograd::trace {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Tensors may be on any device. One at a time is copied to the host.
void write_safetensors(const fs::path& path, const NamedTensors& tensors);

/// Reads the header at once and each tensor on demand, with no file left open. Throws Damaged.
class SafetensorsFile {
 public:
  struct Entry {
    at::ScalarType dtype;
    Shape shape;
    Range bytes;  ///< In the file.
  };

  explicit SafetensorsFile(fs::path path);

  /// Null if there is no such tensor.
  const Entry* find(const std::string& name) const;
  at::Tensor read(const std::string& name) const;

 private:
  void parse();

  fs::path path_;
  std::map<std::string, Entry> entries_;
};

}  // namespace isograd::trace
