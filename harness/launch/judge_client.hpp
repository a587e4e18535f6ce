#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "harness/support/process.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// A judge process, which works through traces while the next cases run. If it dies, only the case that it was on
/// gets an error, and a new judge takes the rest.
class JudgeClient {
 public:
  struct Order {
    fs::path trace;
    /// Now and then during long work, with what the judge is doing.
    std::function<void(const std::string&)> on_progress;
    std::function<void(Verdict, double seconds)> on_verdict;
  };

  JudgeClient(Strings command, fs::path log);

  void submit(Order order) { queue_.push_back(std::move(order)); }
  bool idle() const { return queue_.empty(); }
  /// Of the judge that lives now.
  double cpu_seconds() const;

  /// Does not wait, and says whether an order got its verdict. `awaited` says that all else is waiting for the judge,
  /// so that it has no excuse to stand still.
  bool poll(bool awaited);

 private:
  struct Server {
    Server(const Strings& command, const fs::path& log_path);

    Pipe requests;
    Pipe answers;
    File log;
    Process process;
    std::string received;
    bool busy = false;
    double cpu_seconds = 0;
    double worked_at = 0;
  };

  std::optional<std::string> trouble(Server& server, bool awaited) const;
  bool answer(Verdict verdict, double seconds);

  Strings command_;
  fs::path log_;
  std::unique_ptr<Server> server_;
  std::deque<Order> queue_;
};

}  // namespace isograd
