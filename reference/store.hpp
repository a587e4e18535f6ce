#pragma once

#include <ATen/ATen.h>

#include <map>
#include <optional>

#include "harness/support/files.hpp"
#include "harness/support/range.hpp"

namespace isograd::reference {

/// Where what does not fit in memory goes.
struct Spill {
  fs::path folder;
  int64_t kept_bytes = INT64_MAX;  ///< By each store.
};

/// Flat arrays by name: the first in memory, and the rest in a file that has no name, so that no crash leaves it
/// behind.
class Store {
 public:
  explicit Store(Spill spill) : spill_(std::move(spill)) {}

  bool has(const std::string& name) const { return arrays_.contains(name); }
  /// Copies `values`, from any device, to `offset` in an array of `size` elements.
  void write(const std::string& name, int64_t size, int64_t offset, const at::Tensor& values);
  void write(const std::string& name, const at::Tensor& values) { write(name, values.numel(), 0, values); }
  /// A copy, on the CPU, of what has been written.
  at::Tensor read(const std::string& name, Range span) const;
  at::Tensor read(const std::string& name) const { return read(name, {0, arrays_.at(name).size}); }

 private:
  struct Array {
    at::ScalarType dtype;
    int64_t size;
    at::Tensor memory = {};  ///< Undefined if it is in the file.
    int64_t start = 0;
  };

  Array allocate(at::ScalarType dtype, int64_t size);

  Spill spill_;
  std::map<std::string, Array> arrays_;
  int64_t kept_ = 0;
  int64_t spilled_ = 0;
  std::optional<File> file_;
};

}  // namespace isograd::reference
