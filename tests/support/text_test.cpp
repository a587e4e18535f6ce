#include "harness/support/text.hpp"

#include <gtest/gtest.h>

#include "harness/support/range.hpp"
#include "harness/support/table.hpp"

namespace isograd {
namespace {

TEST(Text, ControlCharactersAndBrokenUtf8BecomeEscapes) {
  EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(printable("caf\xc3\xa9 \xff \xc2\x9b"), "caf\xc3\xa9 \\xff \\xc2\\x9b");
}

TEST(Text, ShellWordsQuoteAllButPlainText) {
  EXPECT_EQ(shell_word("pp=2,ddp=2"), "pp=2,ddp=2");
  EXPECT_EQ(shell_word("it's $(x)"), "'it'\\''s $(x)'");
  EXPECT_EQ(shell_word("=x"), "'=x'");
  EXPECT_EQ(shell_word(""), "''");
}

TEST(Text, NumbersAreListedAsRuns) {
  EXPECT_EQ(numbered("rank", {3}), "rank 3");
  EXPECT_EQ(numbered("rank", {7, 4, 5, 6, 0, 1}), "ranks 0, 1 and 4 to 7");
}

TEST(Text, SuggestsOnlyANearChoice) {
  EXPECT_EQ(suggest("layuot", {"model", "layout"}), "did you mean \"layout\"?");
  EXPECT_EQ(suggest("banana", {"model", "layout"}), "use model or layout");
}

TEST(Table, AlignsColumns) {
  Table table({"name", ">n"});
  table.add({"a", "100"});
  EXPECT_EQ(table.render(), "name    n\na     100\n");
}

TEST(Range, PartsTileTheWholeAndDifferByOneAtMost) {
  for (int64_t size = 0; size < 20; ++size) {
    for (int64_t parts = 1; parts < 9; ++parts) {
      const Range whole{5, 5 + size};
      int64_t reached = whole.begin;
      for (int64_t i = 0; i < parts; ++i) {
        const Range part = whole.part(i, parts);
        EXPECT_EQ(part.begin, std::exchange(reached, part.end));
        EXPECT_EQ(part.size(), size / parts + (i < size % parts ? 1 : 0));
      }
      EXPECT_EQ(reached, whole.end);
    }
  }
}

}  // namespace
}  // namespace isograd
