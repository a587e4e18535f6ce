#pragma once

#include <string>
#include <vector>

namespace isograd {

/// A parser of ours. `run` returns whether it took the input, and throws if it did anything but take it or refuse it
/// in the way that it promises.
struct FuzzTarget {
  std::string name;
  bool (*run)(const std::string& input);
  std::vector<std::string> seeds;
};

const std::vector<FuzzTarget>& fuzz_targets();

}  // namespace isograd
