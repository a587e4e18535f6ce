#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace isograd {

struct Command {
  std::vector<std::string> arguments;                   ///< The first is looked up on PATH.
  std::map<std::string, std::string> environment = {};  ///< On top of this process's.
  // Descriptors; -1 gives /dev/null.
  int input = -1;
  int output = -1;
  int errors = -1;
  int signal_if_orphaned = 9;  ///< What the child gets if this process dies, however it dies.
  bool own_group = true;       ///< Keeps the terminal's Ctrl-C from it, so that this process can stop it in order.
};

/// A child process, which is killed with its owner.
class Process {
 public:
  /// Throws if the program cannot be started.
  explicit Process(const Command& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() { stop(0); }

  /// Whether a child is some Process's.
  static bool is_owned(pid_t pid);

  pid_t pid() const { return pid_; }
  /// The wait status, once it has ended.
  std::optional<int> poll();
  int wait();
  /// Whether it ends within this time.
  bool ends_within(double seconds);
  /// SIGTERM, and SIGKILL after the grace period.
  void stop(double grace_seconds);

 private:
  pid_t pid_;
  std::optional<int> status_;
};

class Pipe {
 public:
  Pipe();
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe();

  int reader() const { return reader_; }
  int writer() const { return writer_; }
  void close_writer();
  /// Appends what has arrived, waiting up to this long for something. False once the writer has closed.
  bool read_into(std::string& text, double seconds) const;

 private:
  int reader_ = -1;
  int writer_ = -1;
};

struct Output {
  int status;  ///< A wait status.
  std::string text;
  std::string errors;
};

/// Runs a program that answers a question, with `input` on its standard input. Throws if it takes minutes.
Output run_briefly(const std::vector<std::string>& arguments, const std::string& input = "",
                   const std::map<std::string, std::string>& environment = {});

/// "was killed by signal 9 (SIGKILL)", or "exited with status 1".
std::string describe_ending(int wait_status);

void sleep_for(double seconds);
/// Ends early for a signal, or if a child ends.
void sleep_until_signal(double seconds);

/// From now on SIGINT, SIGTERM and SIGHUP are only noted. With `all`, so are SIGQUIT, SIGUSR1 and SIGUSR2.
void supervise_signals(bool all = false);
/// The name of the first such signal, if one has come.
std::optional<std::string> interruption();
/// Throws if one has.
void stop_if_interrupted();
/// Its number, or 0, for a caller that deals with it and goes on.
int take_signal();

}  // namespace isograd
