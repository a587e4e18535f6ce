#include "harness/support/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include <thread>
#include <utility>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

// NOLINTNEXTLINE(cppcoreguidelines-avoid-non-const-global-variables): a handler has nothing else.
volatile std::sig_atomic_t first_signal = 0;

/// The children that have not been seen to end, and where to put their wait status.
std::map<pid_t, std::optional<int>*>& running() {
  static std::map<pid_t, std::optional<int>*> children;
  return children;
}

/// Takes the status of any child that has ended, so that adopted orphans do not pile up as zombies either.
bool reap(pid_t which, int options) {
  int status = 0;
  const pid_t pid = waitpid(which, &status, options);
  if (const auto child = running().extract(pid)) *child.mapped() = status;
  return pid > 0;
}

std::string signal_name(int number) {
  static const std::map<int, const char*> names = {{SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"},
                                                   {SIGILL, "SIGILL"},   {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},
                                                   {SIGFPE, "SIGFPE"},   {SIGKILL, "SIGKILL"}, {SIGSEGV, "SIGSEGV"},
                                                   {SIGPIPE, "SIGPIPE"}, {SIGTERM, "SIGTERM"}, {SIGXFSZ, "SIGXFSZ"}};
  return names.contains(number) ? names.at(number) : strsignal(number);
}

void handle(int number, void (*handler)(int)) {
  if (std::signal(number, handler) == SIG_ERR) fail("cannot handle signal {}", number);
}

/// In the child. isograd has one thread, so it is safe to allocate here.
[[noreturn]] void become(const Command& command, pid_t parent, int failure_pipe) {
  if (command.own_group) setpgid(0, 0);
  for (const int number : {SIGINT, SIGTERM, SIGPIPE}) handle(number, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, command.signal_if_orphaned);
  if (getppid() != parent) _exit(127);
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  int target = 0;
  for (const int source : {command.input, command.output, command.errors}) dup2(source < 0 ? null : source, target++);
  for (const auto& [name, value] : command.environment) setenv(name.c_str(), value.c_str(), 1);
  Strings arguments = command.arguments;
  std::vector<char*> pointers(arguments.size() + 1);
  std::ranges::transform(arguments, pointers.begin(), [](std::string& argument) { return argument.data(); });
  execvp(pointers[0], pointers.data());
  const std::string reason = std::strerror(errno);
  _exit(write(failure_pipe, reason.data(), reason.size()) < 0 ? 126 : 127);
}

}  // namespace

Process::Process(const Command& command) : pid_(-1) {
  Pipe failure;
  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) fail("cannot start {}: {}", command.arguments.front(), std::strerror(errno));
  if (pid_ == 0) become(command, parent, failure.writer());
  running()[pid_] = &status_;
  failure.close_writer();
  std::string reason;
  while (failure.read_into(reason, 1)) {
  }
  if (reason.empty()) return;
  wait();
  fail("cannot start {}: {}", printable(command.arguments.front()), reason);
}

bool Process::is_owned(pid_t pid) { return running().contains(pid); }

std::optional<int> Process::poll() {
  while (reap(-1, WNOHANG)) continue;
  return status_;
}

int Process::wait() {
  while (!status_ && (reap(pid_, 0) || errno == EINTR)) continue;
  running().erase(pid_);
  return status_.emplace(status_.value_or(0));
}

bool Process::ends_within(double seconds) {
  for (const double deadline = seconds_now() + seconds; !poll() && seconds_now() < deadline;) sleep_for(0.005);
  return status_.has_value();
}

void Process::stop(double grace_seconds) {
  if (poll()) return;
  if (grace_seconds > 0) kill(pid_, SIGTERM);
  if (!ends_within(grace_seconds)) kill(pid_, SIGKILL);
  wait();
}

Pipe::Pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe: {}", std::strerror(errno));
  reader_ = ends[0];
  writer_ = ends[1];
}

Pipe::~Pipe() {
  close(reader_);
  close_writer();
}

void Pipe::close_writer() {
  if (writer_ >= 0) close(std::exchange(writer_, -1));
}

bool Pipe::read_into(std::string& text, double seconds) const {
  pollfd request{reader_, POLLIN, 0};
  std::array<char, 65536> buffer{};
  for (int milliseconds = static_cast<int>(seconds * 1e3); ::poll(&request, 1, milliseconds) > 0; milliseconds = 0) {
    const ssize_t count = read(reader_, buffer.data(), buffer.size());
    if (count <= 0) return count < 0 && errno == EINTR;
    text.append(buffer.data(), static_cast<size_t>(count));
  }
  return true;
}

Output run_briefly(const Strings& arguments, const std::string& input,
                   const std::map<std::string, std::string>& environment) {
  Pipe question;
  Pipe answer;
  Pipe errors;
  Process process({.arguments = arguments,
                   .environment = environment,
                   .input = question.reader(),
                   .output = answer.writer(),
                   .errors = errors.writer()});
  answer.close_writer();
  if (write(question.writer(), input.data(), input.size()) != std::ssize(input))
    fail("cannot write to {}", printable(arguments.front()));
  question.close_writer();
  Output output{};
  constexpr double patience = 120;
  for (const double deadline = seconds_now() + patience; answer.read_into(output.text, 0.1);
       errors.read_into(output.errors, 0)) {
    if (seconds_now() > deadline)
      fail("{} did not answer in {} s; a GPU driver or a file system may be stuck", printable(arguments.front()),
           patience);
  }
  output.status = process.wait();
  errors.read_into(output.errors, 0);
  return output;
}

std::string describe_ending(int wait_status) {
  if (WIFSIGNALED(wait_status))
    return fmt::format("was killed by signal {} ({})", WTERMSIG(wait_status), signal_name(WTERMSIG(wait_status)));
  return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
}

void sleep_for(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

void sleep_until_signal(double seconds) {
  handle(SIGCHLD, [](int) {});
  ::poll(nullptr, 0, static_cast<int>(seconds * 1e3));
}

void supervise_signals(bool all) {
  const auto note = [](int number) {
    if (first_signal == 0) first_signal = number;
  };
  handle(SIGINT, note);
  handle(SIGTERM, note);
  for (const int number : all ? std::vector{SIGQUIT, SIGUSR1, SIGUSR2} : std::vector<int>{}) handle(number, note);
  // nohup means that a hang-up must not stop the run.
  if (std::signal(SIGHUP, note) == SIG_IGN) handle(SIGHUP, SIG_IGN);
  handle(SIGPIPE, SIG_IGN);
}

int take_signal() {
  const int number = first_signal;
  if (number != 0) first_signal = 0;
  return number;
}

std::optional<std::string> interruption() {
  return first_signal == 0 ? std::nullopt : std::optional(signal_name(first_signal));
}

void stop_if_interrupted() {
  if (const std::optional<std::string> signal = interruption()) fail("interrupted by {}", *signal);
}

}  // namespace isograd
