#include "harness/launch/last_output.hpp"

#include <gmock/gmock.h>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;

std::vector<std::string> shown_of(const std::string& log) {
  const ScratchFolder folder(fs::temp_directory_path());
  write_atomically(folder.path() / "log", log);
  return split(last_output(folder.path() / "log"), '\n');
}

TEST(LastOutput, TheErrorComesBeforeALongNativeBacktrace) {
  for (const char* form : {"frame #{0}: c10::f{1} + 0x9c (0x7f00 in libc10.so)",
                           "[node:71] [{0:2}] lib{1}.so(+0x3c)[0x7f00]", "#{0}  0x7f00 in f{1} ()"}) {
    const auto frame = [&](int number) { return fmt::format(fmt::runtime(form), number, std::string(300, 'x')); };
    std::string log = "what(): out of memory\n";
    for (int number = 0; number < 64; ++number) log += frame(number) + '\n';
    EXPECT_THAT(shown_of(log), ElementsAre("what(): out of memory", "The innermost frames:", frame(0), frame(1),
                                           frame(2), frame(3), frame(4), frame(5)));
  }
}

TEST(LastOutput, APythonErrorComesBeforeItsTraceback) {
  for (const std::string rank : {"", "[rank1]: "}) {
    const std::vector<std::string> lines = {
        rank + "Traceback (most recent call last):", rank + R"(  File "train.py", line 7, in main)",
        rank + "    step()", rank + "ValueError: no data"};
    EXPECT_THAT(shown_of("epoch 1\n" + join(lines, "\n")),
                ElementsAre("epoch 1", lines[3], "The innermost frames:", lines[1], lines[2]));
  }
}

TEST(LastOutput, TheFramesOfAnErrorLongPastAreLeftOut) {
  EXPECT_EQ(shown_of("frame #0: caught\n" + join(Strings(100, "step"), "\n")), Strings(12, "step"));
}

}  // namespace
}  // namespace isograd
