#pragma once

#include <gmock/gmock.h>

#include "harness/support/error.hpp"

namespace isograd {

/// The message with which `action` refuses its input.
template <class Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "(accepted)";
}

}  // namespace isograd
