#pragma once

#include <functional>

#include "reports/compare/history.hpp"

namespace isograd {

/// Where a change came from: its first night, and what the reports of the nights say beyond their figures.
class Origins {
 public:
  struct Details {
    std::string reproduce;
    Json config;
    std::string message;  ///< Of its cause.
  };

  explicit Origins(const History& history);

  /// The baseline's nights, and last the judged one.
  const std::vector<const Night*>& nights() const { return nights_; }
  /// A case in each of those, or null.
  using Row = std::vector<const Observed*>;
  const Row& row(const std::string& id) const;

  /// A sentence on the night that started then, and on what changed in the environment.
  std::string onset(int64_t time) const;
  /// The same for the stretch of nights, up to the judged one, in which the case was so.
  std::string onset(const Row& row, const std::function<bool(const Observed*)>& is_so) const;
  /// Empty if the night's report cannot be read again.
  const Details& details(size_t night, const std::string& id);

 private:
  std::string onset_at(size_t night) const;

  std::vector<const Night*> nights_;
  std::map<std::string_view, Row> rows_;
  Row absent_;
  std::map<size_t, std::map<std::string, Details>> details_;
};

}  // namespace isograd
