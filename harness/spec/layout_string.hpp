#pragma once

#include <optional>

#include "harness/plan/layout.hpp"

namespace isograd {

/// The key=value items of a layout as people type it, in lower case, with no spaces or quotes.
std::vector<std::string> layout_items(const std::string& text);

/// Throws UsageError unless some layout can have this item.
void require_layout_item(const std::string& item);

/// `world` fills a degree of -1, and otherwise must equal the product of the degrees. Throws UsageError.
Layout parse_layout(const std::string& text, std::optional<int> world = std::nullopt);

/// The shortest text that parses to a layout with these fields. A count of 0 micro-batches is left to the case.
std::string spell_layout(const Layout& layout);

}  // namespace isograd
