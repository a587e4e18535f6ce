#include "harness/support/text.hpp"

#include <fnmatch.h>
#include <iconv.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

constexpr std::array<std::string_view, 9> blanks = {" ",      "\t",     "\r",     "\n",    "\u00a0",
                                                    "\u200b", "\u202f", "\u3000", "\ufeff"};

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (size_t i = 0; i < a.size(); ++i) {
    size_t diagonal = row[0];
    row[0] = i + 1;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replaced = diagonal + (a[i] == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replaced, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

/// The length of the printable UTF-8 character that starts the text, or 0.
size_t printable_length(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0U; };
  if (byte(0) < 0x80) return byte(0) >= 0x20 && byte(0) != 0x7f ? 1 : 0;
  const bool c1_control = byte(0) == 0xc2 && byte(1) < 0xa0;
  if (byte(0) < 0xc2 || byte(0) > 0xf4 || c1_control) return 0;
  const size_t length = 2 + static_cast<size_t>(byte(0) >= 0xe0) + static_cast<size_t>(byte(0) >= 0xf0);
  for (size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  return length;
}

std::string scaled(double value, double base, const std::array<std::string_view, 6>& units) {
  size_t unit = 0;
  for (; std::abs(value) >= 999.5 && unit + 1 < units.size(); ++unit) value /= base;
  return fmt::format("{}{}", significant(value), units.at(unit));
}

}  // namespace

std::string plain_text(std::string bytes) {
  const auto line_at = [](std::string_view before) { return std::ranges::count(before, '\n') + 1; };
  std::string text = std::move(bytes);
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    bytes = std::exchange(text, std::string(2 * text.size(), '\0'));
    std::pair from(bytes.data(), bytes.size());
    std::pair to(text.data(), text.size());
    const std::unique_ptr<void, int (*)(iconv_t)> utf16(iconv_open("UTF-8", "UTF-16"), iconv_close);
    iconv(utf16.get(), &from.first, &from.second, &to.first, &to.second);
    text.resize(text.size() - to.second);
    if (from.second > 0) refuse("line {}: its UTF-16 is damaged; save it as UTF-8", line_at(text));
  }
  if (text.starts_with("\ufeff")) text.erase(0, 3);
  if (const size_t zero = text.find('\0'); zero != std::string::npos) {
    refuse(
        "line {}: there is a zero byte, as in UTF-32, in UTF-16 with no byte-order mark, or in a file that is no text; "
        "save it as UTF-8",
        line_at(text.substr(0, zero)));
  }
  for (size_t i = text.find('\r'); i != std::string::npos; i = text.find('\r', i))
    text[i] = text[i + 1] == '\n' ? ' ' : '\n';
  return text;
}

Strings split(std::string_view text, char separator) {
  Strings parts;
  for (size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.emplace_back(text);
  return parts;
}

size_t blank_length(std::string_view text) {
  for (const std::string_view blank : blanks) {
    if (text.starts_with(blank)) return blank.size();
  }
  return 0;
}

std::string trim(std::string_view text) {
  while (blank_length(text) > 0) text.remove_prefix(blank_length(text));
  for (size_t before = 0; std::exchange(before, text.size()) != text.size();) {
    for (const std::string_view blank : blanks) text.remove_suffix(text.ends_with(blank) ? blank.size() : 0);
  }
  return std::string(text);
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::optional<int64_t> parse_integer(std::string_view text) {
  const std::string digits = trim(text);
  int64_t value = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc{} || stop != end) return std::nullopt;
  return value;
}

std::optional<Strings> split_words(std::string_view text) {
  Strings words;
  bool open = false;
  char closing = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (closing == 0 && std::isspace(static_cast<unsigned char>(c)) != 0) {
      open = false;
      continue;
    }
    if (!std::exchange(open, true)) words.emplace_back();
    if (c == closing) {
      closing = 0;
    } else if (closing == 0 && (c == '\'' || c == '"')) {
      closing = c;
    } else {
      words.back() += c == '\\' && closing != '\'' && i + 1 < text.size() ? text[++i] : c;
    }
  }
  return closing == 0 ? std::optional(words) : std::nullopt;
}

std::string quote(std::string_view text) {
  constexpr size_t longest = 200;
  return fmt::format(R"("{}{}")", printable(text.substr(0, longest)), text.size() > longest ? "..." : "");
}

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    out += length > 0 ? text.substr(0, length) : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string shell_word(std::string_view text) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-+=,./:@").find(static_cast<char>(c)) != std::string_view::npos;
  };
  // zsh expands a leading "=".
  if (!text.empty() && text[0] != '=' && std::ranges::all_of(text, plain)) return std::string(text);
  return fmt::format("'{}'", join(split(text, '\''), "'\\''"));
}

std::string suggest(std::string_view word, const Strings& choices) {
  const std::string typed = lower(word.substr(0, 64));
  const auto distance = [&](const std::string& choice) { return edit_distance(typed, choice); };
  const auto nearest = std::ranges::min_element(choices, {}, distance);
  if (nearest != choices.end() && distance(*nearest) <= std::max<size_t>(1, (typed.size() + 1) / 3)) {
    return fmt::format(R"(did you mean "{}"?)", *nearest);
  }
  return fmt::format("use {}", join(choices, ", ", " or "));
}

bool glob_matches(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), FNM_EXTMATCH) == 0;
}

std::string count_of(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string numbered(std::string_view noun, std::vector<int> numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  Strings runs;
  for (size_t first = 0; first < numbers.size();) {
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    if (last - first < 2) last = first;
    runs.push_back(last == first ? fmt::to_string(numbers[first])
                                 : fmt::format("{} to {}", numbers[first], numbers[last]));
    first = last + 1;
  }
  return fmt::format("{}{}{}", noun, numbers.size() == 1 ? " " : "s ", some_of(runs, 8));
}

std::string some_of(const Strings& names, size_t most) {
  if (names.size() <= most) return join(names, ", ", " and ");
  const Strings first(names.begin(), names.begin() + static_cast<std::ptrdiff_t>(most));
  return fmt::format("{} and {} more", join(first), names.size() - most);
}

std::string fixed(double value, int decimals) { return fmt::format("{:.{}f}", value, decimals); }

std::string significant(double value, int digits) { return fmt::format("{:.{}g}", value, digits); }

std::string format_bytes(double bytes) { return scaled(bytes, 1000, {" B", " kB", " MB", " GB", " TB", " PB"}); }

std::string format_count(double count) { return scaled(count, 1000, {"", "k", "M", "B", "T", "P"}); }

std::string format_seconds(double seconds) {
  if (seconds >= 99.95) return fmt::format("{} s", fixed(seconds, 0));
  if (seconds >= 0.9995) return fmt::format("{} s", fixed(seconds, 1));
  return fmt::format("{} ms", significant(seconds * 1e3));
}

std::string format_percent(double share) { return fmt::format("{}%", fixed(share * 100, 0)); }

}  // namespace isograd
