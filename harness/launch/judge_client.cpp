#include "harness/launch/judge_client.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <iostream>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/processes.hpp"

namespace isograd {

JudgeClient::Server::Server(const std::vector<std::string>& command, const fs::path& log_path)
    : log(log_path, O_WRONLY | O_CREAT | O_TRUNC),
      process(
          {.arguments = command, .input = requests.reader(), .output = answers.writer(), .errors = log.descriptor()}) {}

JudgeClient::JudgeClient(std::vector<std::string> command, fs::path log, Progress progress)
    : command_(std::move(command)),
      log_(std::move(log)),
      progress_(std::move(progress)),
      server_(std::make_unique<Server>(command_, log_)) {}

void JudgeClient::log_progress(size_t /*ticket*/, const std::string& text) { std::cerr << "judging: " << text << '\n'; }

JudgeClient::Answer JudgeClient::answer(double seconds, Verdict verdict) {
  const size_t ticket = queue_.front().first;
  queue_.pop_front();
  return {ticket, seconds, std::move(verdict)};
}

std::optional<std::string> JudgeClient::trouble(Server& server, bool awaited) const {
  if (const std::optional<int> status = server.process.poll()) return describe_ending(*status);
  const double used = process_state(server.process.pid()).value_or(ProcessState{}).cpu_seconds;
  if (std::exchange(server.cpu_seconds, used) != used || !awaited) server.worked_at = seconds_now();
  constexpr double patience = 120;
  if (seconds_now() - server.worked_at > patience) return cat("did nothing for ", format_seconds(patience));
  return std::nullopt;
}

JudgeClient::Answer JudgeClient::await(const fs::path& trace) {
  for (submit(0, trace);; sleep_for(0.01)) {
    if (const std::optional<std::string> signal = interruption()) fail("interrupted by ", *signal);
    if (std::optional<Answer> found = poll(true)) return std::move(*found);
  }
}

std::optional<JudgeClient::Answer> JudgeClient::poll(bool awaited) {
  if (idle()) return std::nullopt;
  // A judge that died between cases has cost no case its verdict.
  if (!server_ || (!server_->busy && server_->process.poll())) server_ = std::make_unique<Server>(command_, log_);
  Server& server = *server_;
  if (!server.busy) {
    // A path fits the pipe's buffer. If the judge has died, that is noticed below.
    const std::string request = dump(queue_.front().second.string()) + "\n";
    server.busy = true;
    if (write(server.requests.writer(), request.data(), request.size()) != std::ssize(request)) server.process.stop(0);
    server.worked_at = seconds_now();
  }
  server.answers.read_into(server.received, 0);
  for (size_t end = server.received.find('\n'); end != std::string::npos; end = server.received.find('\n')) {
    const Json reply = Json::parse(server.received.substr(0, end));
    server.received.erase(0, end + 1);
    if (reply.contains("progress")) {
      progress_(queue_.front().first, reply["progress"].get<std::string>());
      continue;
    }
    server.busy = false;
    return answer(reply.at("seconds").get<double>(), decode<Verdict>(reply.at("verdict")));
  }
  const std::optional<std::string> problem = trouble(server, awaited);
  if (!problem) return std::nullopt;
  server_.reset();
  return answer(0, Verdict::without_evidence(Status::Error, {.code = "judge-failed",
                                                             .message = cat("the judge ", *problem, '.'),
                                                             .details = read_tail(log_, 12)}));
}

}  // namespace isograd
