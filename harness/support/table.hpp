#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace isograd {

/// A plain-text table. A heading that starts with ">" marks a right-aligned column.
class Table {
 public:
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells) { rows_.push_back(std::move(cells)); }
  /// The headings first.
  const std::vector<std::vector<std::string>>& rows() const { return rows_; }
  const std::vector<bool>& right_aligned() const { return right_aligned_; }
  std::string render(std::string_view indent = "") const;

 private:
  std::vector<bool> right_aligned_;
  std::vector<std::vector<std::string>> rows_;
};

/// Breaks a paragraph into indented lines, each with its newline.
std::string wrap(std::string_view text, std::string_view indent = "", size_t width = 110);

}  // namespace isograd
