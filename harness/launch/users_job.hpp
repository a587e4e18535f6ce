#pragma once

#include <memory>

#include "harness/support/process.hpp"
#include "harness/support/text.hpp"

namespace isograd {

/// A job that isograd only looks at. It has isograd's input, output and signals, and goes on if isograd dies.
class UsersJob {
 public:
  /// Throws UsageError if it cannot be started.
  explicit UsersJob(const Strings& command, const std::map<std::string, std::string>& variables = {});

  /// Waits for its end, for so long at most.
  bool ends_within(double seconds);
  /// SIGTERM, and later SIGKILL.
  void stop();
  int wait_status() { return process_->wait(); }
  /// As a shell gives it.
  int exit_status();

 private:
  std::unique_ptr<Process> process_;
};

}  // namespace isograd
