#pragma once

#include <stdexcept>

#include "harness/support/text.hpp"

namespace isograd {

/// Bad usage or input: exit status 2. The message names the value, the rule and the fix.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw UsageError(cat(parts...));
}

/// For everything that is not the user's input: a broken environment, a damaged file, a bug.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(cat(parts...));
}

}  // namespace isograd
