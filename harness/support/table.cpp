#include "harness/support/table.hpp"

#include <algorithm>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

size_t characters(std::string_view text) {
  return static_cast<size_t>(std::ranges::count_if(text, [](unsigned char c) { return (c & 0xc0U) != 0x80; }));
}

}  // namespace

Table::Table(Strings headings) {
  for (std::string& heading : headings) {
    right_aligned_.push_back(heading.starts_with('>'));
    if (right_aligned_.back()) heading.erase(0, 1);
  }
  rows_.push_back(std::move(headings));
}

std::string Table::render(std::string_view indent) const {
  std::vector<size_t> widths(right_aligned_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) widths.at(i) = std::max(widths.at(i), characters(printable(row[i])));
  }
  std::string text;
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      const std::string padding(widths[i] - characters(cell), ' ');
      line += (right_aligned_[i] ? padding + cell : cell + padding) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    if (!line.empty()) text += fmt::format("{}{}\n", indent, line);
  }
  return text;
}

std::string wrap(std::string_view text, std::string_view indent, size_t width) {
  std::string result;
  for (const std::string& paragraph : split(text, '\n')) {
    std::string line;
    for (const std::string& word : split(printable(paragraph), ' ')) {
      if (!line.empty() && indent.size() + line.size() + word.size() >= width) {
        result += fmt::format("{}{}\n", indent, line);
        line.clear();
      }
      line += line.empty() ? word : " " + word;
    }
    result += fmt::format("{}{}\n", indent, line);
  }
  return result;
}

}  // namespace isograd
