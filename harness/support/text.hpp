#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "harness/support/lists.hpp"

namespace isograd {

/// With `last`, the final separator differs: "a, b or c".
template <class Items>
std::string join(const Items& items, std::string_view separator = ", ", std::string_view last = {}) {
  std::string text;
  size_t index = 0;
  for (const auto& item : items) {
    if (index++ > 0) text += index == std::size(items) && !last.empty() ? last : separator;
    text += fmt::to_string(item);
  }
  return text;
}

/// From UTF-8, or UTF-16 with a byte-order mark, to UTF-8 with line feeds. Throws UsageError.
std::string plain_text(std::string bytes);

Strings split(std::string_view text, char separator);
/// The length of the white space that starts the text, such as a no-break space from a web page; or 0.
size_t blank_length(std::string_view text);
std::string trim(std::string_view text);
std::string lower(std::string_view text);
std::optional<int64_t> parse_integer(std::string_view text);

/// As a shell would, with quotes and backslashes, but with no expansion. Empty if a quote is never closed.
std::optional<Strings> split_words(std::string_view text);

/// In double quotes, shortened, and with control characters escaped: for a user's value in a message.
std::string quote(std::string_view text);
/// Control characters and invalid UTF-8 become escapes, so that the text cannot drive a terminal.
std::string printable(std::string_view text);
/// One word for a POSIX shell.
std::string shell_word(std::string_view text);

/// The fix for an unknown word: `did you mean "x"?` if a choice is close, else the list of choices.
std::string suggest(std::string_view word, const Strings& choices);
/// With ksh's forms too, such as !(pattern).
bool glob_matches(const std::string& pattern, const std::string& text);

/// "1 rank", "2 ranks".
std::string count_of(int64_t count, std::string_view noun);
/// "rank 3", "ranks 0, 2 and 4 to 7".
std::string numbered(std::string_view noun, std::vector<int> numbers);
/// The first few names, then "and N more".
std::string some_of(const Strings& names, size_t most = 3);

std::string fixed(double value, int decimals);
std::string significant(double value, int digits = 3);
std::string format_bytes(double bytes);
/// "950", "12.3k", "4.95M".
std::string format_count(double count);
std::string format_seconds(double seconds);
std::string format_percent(double share);

}  // namespace isograd
