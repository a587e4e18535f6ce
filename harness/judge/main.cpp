// isograd-judge TRACE          prints the verdict of one trace as JSON; exits 0 on a pass, 1 on a failure, else 3.
// isograd-judge --serve LOCK   answers each line of input, a trace's path as a JSON string, with a line of JSON,
//                              and before that with lines of progress. It holds LOCK while it works, which keeps it
//                              out of timed passes, and spills to LOCK's folder.
// isograd-judge --follow, --merge   serve `isograd audit`; see audit/audit.hpp.

#include <ATen/DeviceAccelerator.h>
#include <malloc.h>
#include <unistd.h>

#include <iostream>
#include <mutex>

#include "harness/judge/audit/audit.hpp"
#include "harness/judge/budget.hpp"
#include "harness/judge/judge.hpp"
#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

using Say = void (*)(const std::string&);

Verdict judge_or_explain(const fs::path& folder, const fs::path& scratch, Say say) {
  std::mutex mutex;
  Throttle trimming(0.25);
  Throttle saying(10);
  const auto progress = [&](const std::string& text) {
    const std::scoped_lock lock(mutex);
    // The holes that small tensors leave in the heap add up over a deep model's layers.
    if (trimming.is_due()) malloc_trim(0);
    if (saying.is_due()) say(text);
  };
  try {
    return judge::judge_trace(folder, {spill_folder(scratch), progress});
  } catch (const std::exception& error) {
    return Verdict::without_evidence({Code::JudgeFailed, printable(split(error.what(), '\n').front())});
  }
}

/// The next case's ranks need it, however this one ended.
void give_memory_back() {
  if (const auto type = at::getAccelerator(); type && at::getDeviceAllocator(*type)->initialized())
    at::accelerator::emptyCache();
}

void serve(const fs::path& lock_path) {
  const Say say = [](const std::string& text) { std::cout << dump({{"progress", text}}) << '\n' << std::flush; };
  for (std::string line; std::getline(std::cin, line);) {
    const FileLock lock(lock_path);
    const double start = seconds_now();
    const Verdict verdict = judge_or_explain(Json::parse(line).get<std::string>(), lock_path.parent_path(), say);
    give_memory_back();
    std::cout << dump({{"seconds", seconds_now() - start}, {"verdict", encode(verdict)}}) << '\n' << std::flush;
  }
}

/// A layer's tensors differ in size, so the heap would keep much more than is ever alive. Large ones go back to the
/// kernel at once instead, and LibTorch asks for huge pages, which makes getting them again cheap.
void configure_allocator() {
  keep_freed_memory();
  mallopt(M_MMAP_THRESHOLD, 2 << 20);
  setenv("THP_MEM_ALLOC_ENABLE", "1", 0);
}

ExitStatus run(const Strings& arguments) {
  if (arguments.size() == 2 && arguments[0] == "--follow") {
    judge::audit::follow(arguments[1]);
    return ExitStatus::AsExpected;
  }
  if (arguments.size() > 2 && arguments[0] == "--merge") {
    std::cout << dump(encode(judge::audit::merge({arguments.begin() + 2, arguments.end()}, split(arguments[1], ','))))
              << '\n';
    return ExitStatus::AsExpected;
  }
  configure_allocator();
  if (arguments.size() == 2 && arguments[0] == "--serve") {
    serve(arguments[1]);
    return ExitStatus::AsExpected;
  }
  if (arguments.size() != 1 || arguments[0].starts_with('-')) {
    std::cerr << "usage: isograd-judge TRACE\n";
    return ExitStatus::BadUsage;
  }
  const fs::path trace = arguments[0];
  const Verdict verdict = judge_or_explain(trace, access(trace.c_str(), W_OK) == 0 ? trace : fs::temp_directory_path(),
                                           [](const std::string& text) { std::cerr << text << '\n'; });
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
