#pragma once

#include <stdexcept>

#include "harness/support/text.hpp"

namespace isograd {

/// Bad usage or input: exit status 2. The message names the value, the rule and the fix.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Values>
[[noreturn]] void refuse(fmt::format_string<Values...> message, Values&&... values) {
  throw UsageError(fmt::format(message, std::forward<Values>(values)...));
}

/// For everything that is not the user's input: a broken environment, a damaged file, a bug.
template <class... Values>
[[noreturn]] void fail(fmt::format_string<Values...> message, Values&&... values) {
  throw std::runtime_error(fmt::format(message, std::forward<Values>(values)...));
}

}  // namespace isograd
