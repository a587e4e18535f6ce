// isograd-judge TRACE          prints the verdict of one trace as JSON; exits 0 on a pass, 1 on a failure, else 3.
// isograd-judge --serve LOCK   answers each line of input, a trace's path as a JSON string, with a line of JSON. It
//                              holds LOCK while it works, which keeps it out of timed passes.

#include <iostream>

#include "harness/judge/judge.hpp"
#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

Verdict judge_or_explain(const fs::path& folder) {
  try {
    return judge::judge_trace(folder);
  } catch (const std::exception& error) {
    return Verdict::without_evidence(Status::Error, {"judge-failed", printable(split(error.what(), '\n').front())});
  }
}

void serve(const fs::path& lock_path) {
  for (std::string line; std::getline(std::cin, line);) {
    const FileLock lock(lock_path);
    const double start = seconds_now();
    const Verdict verdict = judge_or_explain(Json::parse(line).get<std::string>());
    std::cout << dump({{"seconds", seconds_now() - start}, {"verdict", encode(verdict)}}) << '\n' << std::flush;
  }
}

ExitStatus run(const std::vector<std::string>& arguments) {
  keep_freed_memory();
  if (arguments.size() == 2 && arguments[0] == "--serve") {
    serve(arguments[1]);
    return ExitStatus::AsExpected;
  }
  if (arguments.size() != 1 || arguments[0].starts_with('-')) {
    std::cerr << "usage: isograd-judge TRACE\n";
    return ExitStatus::BadUsage;
  }
  const Verdict verdict = judge_or_explain(arguments[0]);
  std::cout << dump(encode(verdict), 1) << '\n';
  if (verdict.status == Status::Pass) return ExitStatus::AsExpected;
  return verdict.status == Status::Fail ? ExitStatus::Failed : ExitStatus::NoVerdict;
}

}  // namespace
}  // namespace isograd

int main(int argc, char** argv) {
  try {
    return static_cast<int>(isograd::run({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::cerr << "isograd-judge: " << error.what() << '\n';
    return static_cast<int>(isograd::ExitStatus::NoVerdict);
  }
}
