#include "harness/workflow/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <iostream>

namespace isograd {

bool Progress::is_terminal() { return isatty(STDERR_FILENO) != 0 && environment_variable("TERM") != "dumb"; }

void Progress::update(const Case& c, const std::string& activity) {
  running_ = printable(activity.empty() ? c.id : c.id + ": " + activity);
  redraw();
  if (!live_ && !activity.empty() && log_.is_due()) std::cerr << running_ << '\n';
}

void Progress::finish(const CaseResult& result) {
  ++finished_;
  if (!live_ || !result.as_expected) {
    clear();
    std::cerr << counter() << printable(result.id) << ": " << outcome_text(result) << '\n';
  }
  redraw();
}

void Progress::clear() const {
  if (live_) std::cerr << "\r\033[K";
}

std::string Progress::counter() const {
  return label_.empty() ? fmt::format("[{:{}}/{}] ", finished_, std::to_string(total_).size(), total_) : label_ + ": ";
}

void Progress::redraw() const {
  if (!live_) return;
  winsize size{};
  const size_t columns = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 80;
  clear();
  std::cerr << fmt::format("{}{:.0f} s  {}", counter(), seconds_now() - started_, running_).substr(0, columns - 1);
}

}  // namespace isograd
