#pragma once

#include "harness/spec/case.hpp"
#include "harness/support/system.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// How far a suite has got, on standard error. On a terminal, one line that is rewritten. In a log, a line for each
/// case, and twice a minute for a long one.
class Progress {
 public:
  explicit Progress(size_t total) : total_(total) {}
  /// For a part of a longer command: always as in a log, under this label.
  explicit Progress(std::string label) : label_(std::move(label)), live_(false) {}

  void update(const Case& c, const std::string& activity);
  void finish(const CaseResult& result);
  void clear() const;

 private:
  static bool is_terminal();
  std::string counter() const;
  void redraw() const;

  size_t total_ = 0;
  size_t finished_ = 0;
  std::string label_;
  std::string running_;
  Throttle log_{30};
  double started_ = seconds_now();
  bool live_ = is_terminal();
};

}  // namespace isograd
