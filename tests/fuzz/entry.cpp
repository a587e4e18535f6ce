// libFuzzer's entry points. FUZZ_TARGET names the target, and its seeds are written to the folder FUZZ_CORPUS.

#include <algorithm>

#include "harness/support/error.hpp"
#include "harness/support/files.hpp"
#include "harness/support/system.hpp"
#include "tests/fuzz/targets.hpp"

namespace {

const isograd::FuzzTarget& target() {
  using namespace isograd;
  static const auto found =
      std::ranges::find(fuzz_targets(), environment_variable("FUZZ_TARGET").value_or(""), &FuzzTarget::name);
  if (found == fuzz_targets().end()) fail("FUZZ_TARGET names no target");
  return *found;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const isograd::fs::path corpus = isograd::environment_variable("FUZZ_CORPUS").value_or(".");
  int number = 0;
  for (const std::string& seed : target().seeds)
    isograd::write_atomically(corpus / fmt::format("seed-{}", ++number), seed);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  target().run({reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
