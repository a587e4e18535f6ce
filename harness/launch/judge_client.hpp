#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "harness/launch/process.hpp"
#include "reports/result.hpp"

namespace isograd {

/// A judge process, which works through traces while the next cases run. If it dies, only the case that it was on
/// gets an error, and a new judge takes the rest.
class JudgeClient {
 public:
  struct Answer {
    size_t ticket;
    double seconds;
    Verdict verdict;
  };

  /// Told, now and then during long work, of a ticket and what the judge is doing with it.
  using Progress = std::function<void(size_t, const std::string&)>;

  JudgeClient(std::vector<std::string> command, fs::path log, Progress progress = log_progress);

  void submit(size_t ticket, const fs::path& trace) { queue_.emplace_back(ticket, trace); }
  bool idle() const { return queue_.empty(); }
  /// Does not wait. `awaited` says that all else is waiting for the judge, so that it has no excuse to stand still.
  std::optional<Answer> poll(bool awaited);
  /// For a caller with nothing else to do, and nothing submitted. Throws if a signal comes first.
  Answer await(const fs::path& trace);

 private:
  struct Server {
    Server(const std::vector<std::string>& command, const fs::path& log_path);

    Pipe requests;
    Pipe answers;
    File log;
    Process process;
    std::string received;
    bool busy = false;
    double cpu_seconds = 0;
    double worked_at = 0;
  };

  static void log_progress(size_t ticket, const std::string& text);
  std::optional<std::string> trouble(Server& server, bool awaited) const;
  Answer answer(double seconds, Verdict verdict);

  std::vector<std::string> command_;
  fs::path log_;
  Progress progress_;
  std::unique_ptr<Server> server_;
  std::deque<std::pair<size_t, fs::path>> queue_;
};

}  // namespace isograd
