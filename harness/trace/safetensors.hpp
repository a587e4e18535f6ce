#pragma once

#include <ATen/ATen.h>

#include <functional>
#include <map>

#include "harness/support/files.hpp"
#include "harness/support/range.hpp"

namespace isograd::trace {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Tensors may be on any device. One at a time is copied to the host.
void write_safetensors(const fs::path& path, const NamedTensors& tensors);
/// The same for tensors that are made one at a time. `blanks` give their names, dtypes and shapes.
void write_safetensors(const fs::path& path, const NamedTensors& blanks, const std::function<at::Tensor(size_t)>& make);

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
  /// That part of the flattened tensor.
  at::Tensor read(const std::string& name, Range part) const;
  /// zlib's CRC-32 of its bytes.
  uint32_t digest(const std::string& name) const;

 private:
  const Entry& require(const std::string& name) const;

  fs::path path_;
  std::map<std::string, Entry> entries_;
};

}  // namespace isograd::trace
