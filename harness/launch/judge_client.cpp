#include "harness/launch/judge_client.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "harness/launch/last_output.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/processes.hpp"

namespace isograd {

JudgeClient::Server::Server(const Strings& command, const fs::path& log_path)
    : log(log_path, O_WRONLY | O_CREAT | O_TRUNC),
      process(
          {.arguments = command, .input = requests.reader(), .output = answers.writer(), .errors = log.descriptor()}) {}

JudgeClient::JudgeClient(Strings command, fs::path log)
    : command_(std::move(command)), log_(std::move(log)), server_(std::make_unique<Server>(command_, log_)) {}

bool JudgeClient::answer(Verdict verdict, double seconds) {
  const Order order = std::move(queue_.front());
  queue_.pop_front();
  order.on_verdict(std::move(verdict), seconds);
  return true;
}

std::optional<std::string> JudgeClient::trouble(Server& server, bool awaited) const {
  if (const std::optional<int> status = server.process.poll()) return describe_ending(*status);
  const double used = process_state(server.process.pid()).value_or(ProcessState{}).cpu_seconds;
  if (std::exchange(server.cpu_seconds, used) != used || !awaited) server.worked_at = seconds_now();
  constexpr double patience = 120;
  if (seconds_now() - server.worked_at > patience) return fmt::format("did nothing for {}", format_seconds(patience));
  return std::nullopt;
}

double JudgeClient::cpu_seconds() const {
  return server_ ? process_state(server_->process.pid()).value_or(ProcessState{}).cpu_seconds : 0;
}

bool JudgeClient::poll(bool awaited) {
  if (idle()) return false;
  // A judge that died between cases has cost no case its verdict.
  if (!server_ || (!server_->busy && server_->process.poll())) server_ = std::make_unique<Server>(command_, log_);
  Server& server = *server_;
  if (!server.busy) {
    // A path fits the pipe's buffer. If the judge has died, that is noticed below.
    const std::string request = dump(queue_.front().trace.string()) + "\n";
    server.busy = true;
    if (write(server.requests.writer(), request.data(), request.size()) != std::ssize(request)) server.process.stop(0);
    server.worked_at = seconds_now();
  }
  server.answers.read_into(server.received, 0);
  for (size_t end = server.received.find('\n'); end != std::string::npos; end = server.received.find('\n')) {
    const Json reply = Json::parse(server.received.substr(0, end));
    server.received.erase(0, end + 1);
    if (reply.contains("progress")) {
      queue_.front().on_progress(reply["progress"].get<std::string>());
      continue;
    }
    server.busy = false;
    return answer(decode<Verdict>(reply.at("verdict")), reply.at("seconds").get<double>());
  }
  const std::optional<std::string> problem = trouble(server, awaited);
  if (!problem) return false;
  server_.reset();
  return answer(
      Verdict::without_evidence(
          {.code = Code::JudgeFailed, .message = fmt::format("the judge {}.", *problem), .details = last_output(log_)}),
      0);
}

}  // namespace isograd
