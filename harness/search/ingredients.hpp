#pragma once

#include <functional>

#include "harness/spec/case.hpp"

// What a case is made of, and the ways to have less of each part.

namespace isograd {

/// A case while it is edited.
struct Draft {
  explicit Draft(const Case& c);
  /// Throws UsageError if that is no case, or if its planted fault does not apply.
  Case resolve() const;

  Json keys;  ///< Those that are not at their defaults, but for the layout.
  Layout layout;
};

using Edit = std::function<void(Draft&)>;

struct CasePart {
  std::string key;
  std::string value;
  std::vector<Edit> edits;  ///< The boldest first.

  std::string name() const { return key + "=" + value; }
};

/// One for each ingredient, in an order in which their edits can follow each other.
std::vector<CasePart> parts_of(const Case& c);

/// Edits that leave only some of the axes, each with two ranks.
std::vector<Edit> fewer_axes(const Layout& layout);

/// Whether a trial of it costs no more than one of a built-in tiny model.
bool is_tiny(const Case& c);

}  // namespace isograd
