#include "harness/launch/users_job.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "harness/launch/orphans.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {

UsersJob::UsersJob(const Strings& command, const std::map<std::string, std::string>& variables) {
  supervise_signals(/*all=*/true);
  // So that they stay among this process's descendants.
  adopt_orphans();
  try {
    process_ = std::make_unique<Process>(Command{.arguments = command,
                                                 .environment = variables,
                                                 .input = STDIN_FILENO,
                                                 .output = STDOUT_FILENO,
                                                 .errors = STDERR_FILENO,
                                                 .signal_if_orphaned = 0,
                                                 .own_group = false});
  } catch (const std::runtime_error& error) {
    refuse("{}", error.what());
  }
}

bool UsersJob::ends_within(double seconds) {
  Process& process = *process_;
  for (const double deadline = seconds_now() + seconds; !process.poll(); sleep_until_signal(std::min(seconds, 0.1))) {
    const int number = take_signal();
    // The terminal sends its keys' signals to the job by itself.
    const bool is_sent = (number == SIGINT || number == SIGQUIT) && tcgetpgrp(STDERR_FILENO) == getpgrp();
    if (number != 0 && !is_sent) kill(process.pid(), number);
    if (seconds_now() > deadline) return false;
  }
  return true;
}

void UsersJob::stop() { process_->stop(30); }

int UsersJob::exit_status() {
  const int status = wait_status();
  return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

}  // namespace isograd
