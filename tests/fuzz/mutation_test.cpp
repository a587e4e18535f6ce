// A quick, seeded stand-in for scripts/fuzz.

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "harness/support/text.hpp"
#include "tests/fuzz/targets.hpp"

namespace isograd {
namespace {

std::string mutate(std::string text, std::mt19937& random) {
  constexpr std::array words = {"-1",
                                "0",
                                "9223372036854775807",
                                "-9223372036854775808",
                                "1e999",
                                "null",
                                "[",
                                "]",
                                "{",
                                "}",
                                "\"",
                                ",",
                                ":",
                                "\\",
                                "/*",
                                "//",
                                "\n",
                                "\r",
                                " ",
                                "=",
                                "\xff\xfe",
                                "\x1b",
                                "true",
                                "[[]]",
                                "{}",
                                "2",
                                "3",
                                ".5"};
  const size_t at = random() % text.size();
  const size_t length = 1 + random() % 8;
  switch (random() % 4) {
    case 0:
      return text.erase(at, length) + " ";
    case 1:
      return text.insert(at, text.substr(random() % text.size(), 4 * length));
    case 2:
      return text.insert(at, words.at(random() % words.size()));
    default:
      return text.replace(std::min(text.find_first_of("0123456789", at), at + 20) % text.size(), 1,
                          words.at(random() % words.size()));
  }
}

TEST(Parsers, TakeOrRefuseEveryMutationOfTheirSeeds) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): a failure must come again.
  for (const FuzzTarget& target : fuzz_targets()) {
    for (const std::string& seed : target.seeds) ASSERT_TRUE(target.run(seed)) << seed;
    constexpr int tries = 5000;
    int taken = 0;
    for (int i = 0; i < tries; ++i) {
      std::string input = target.seeds[i % target.seeds.size()];
      for (int changes = 1 + i % 3; changes > 0; --changes) input = mutate(input, random);
      try {
        taken += static_cast<int>(target.run(input));
      } catch (const std::exception& error) {
        FAIL() << target.name << ": " << error.what() << "\non " << printable(input);
      }
    }
    EXPECT_GT(taken, 20) << target.name;
    EXPECT_LT(taken, tries / 2) << target.name;
  }
}

}  // namespace
}  // namespace isograd
