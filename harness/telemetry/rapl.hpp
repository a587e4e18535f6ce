#pragma once

#include <vector>

#include "harness/support/files.hpp"

namespace isograd {

/// The energy counters of the CPU packages, through Linux's powercap files.
class Rapl {
 public:
  /// Throws if there are none, or they may not be read.
  explicit Rapl(const fs::path& powercap);

  /// Of all packages since construction. A counter wraps within minutes, so call this more often than that.
  double joules();

 private:
  struct Package {
    fs::path counter;
    int64_t range;
    int64_t last;
  };
  std::vector<Package> packages_;
  int64_t microjoules_ = 0;
};

}  // namespace isograd
