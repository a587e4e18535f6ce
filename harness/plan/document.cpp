#include "harness/plan/document.hpp"

#include <algorithm>
#include <vector>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

constexpr size_t deepest = 16;
constexpr size_t most_keys = 256;
constexpr size_t longest_key = 256;
constexpr size_t most_values = 250000;

std::string from_utf16(const std::string& bytes) {
  const size_t high = bytes.starts_with("\xfe") ? 0 : 1;
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(bytes[at]); };
  std::u16string units;
  for (size_t at = 2; at + 1 < bytes.size(); at += 2)
    units += static_cast<char16_t>(byte(at + high) * 256 + byte(at + 1 - high));
  std::string text;
  for (size_t start = 0; start <= units.size();) {
    const size_t end = std::min(units.find(u'\n', start), units.size()) + 1;
    try {
      // The standard library's one conversion that is not deprecated.
      const std::u8string line = fs::path(units.substr(start, end - start)).u8string();
      if (end > units.size() && bytes.size() % 2 != 0) fail("it ends in half a unit");
      text.append(line.begin(), line.end());
    } catch (const std::runtime_error&) {
      refuse("line ", std::ranges::count(text, '\n') + 1, ": its UTF-16 is damaged; save it as UTF-8");
    }
    start = end;
  }
  return text;
}

/// Rewrites the text as strict JSON, with everything where it was, and notes each value's line. Syntax errors are
/// left to the parser.
class Tidier {
 public:
  explicit Tidier(std::string& text) : text_(text) {}

  std::map<std::string, int> run() {
    for (skip_blanks(); at_ < text_.size(); skip_blanks()) token();
    return std::move(lines_);
  }

 private:
  struct Open {
    std::string path;
    bool is_object;
    size_t count = 0;
    std::string key = {};
  };

  bool sees(std::string_view word) const { return std::string_view(text_).substr(at_).starts_with(word); }

  void blank_until(size_t end) {
    for (; at_ < std::min(end, text_.size()); ++at_) {
      line_ += static_cast<int>(text_[at_] == '\n');
      if (text_[at_] != '\n') text_[at_] = ' ';
    }
  }

  void skip_blanks() {
    while (true) {
      if (sees("//")) {
        blank_until(text_.find('\n', at_));
      } else if (sees("/*")) {
        const size_t end = text_.find("*/", at_ + 2);
        if (end == std::string::npos) refuse("line ", line_, ": this comment never ends; close it with */");
        blank_until(end + 2);
      } else if (const size_t length = blank_length(std::string_view(text_).substr(at_)); length > 0) {
        blank_until(at_ + length);
      } else {
        return;
      }
    }
  }

  void token() {
    const char c = text_[at_];
    if (c == '\'' || sees("“") || sees("”") || sees("„") || sees("‘"))
      refuse("line ", line_, ": text must be in straight double quotes; write \"...\"");
    if (c == '#') refuse("line ", line_, ": # starts no comment here; write //");
    const size_t start = at_++;
    if (c == '}' || c == ']') {
      if (previous_ == ',' && follows_value_) text_[comma_] = ' ';
      if (!open_.empty()) open_.pop_back();
    } else if (c == ',') {
      comma_ = start;
      follows_value_ = std::string_view("[{,:").find(previous_) == std::string_view::npos;
    } else if (c != ':') {
      word(start);
    }
    previous_ = c;
  }

  /// To the closing quote, or the end of the line if there is none.
  void skip_string() {
    for (bool escaped = false; at_ < text_.size() && text_[at_] != '\n';) {
      const char c = text_[at_++];
      if (c == '"' && !escaped) return;
      escaped = c == '\\' && !escaped;
    }
  }

  void word(size_t start) {
    const char c = text_[start];
    if (c == '"') skip_string();
    const bool starts_item = open_.empty() || previous_ == ',' || previous_ == '[' || previous_ == '{';
    if (starts_item && !open_.empty()) begin_item(open_.back(), start);
    if (c != '{' && c != '[') return;
    if (open_.size() > deepest)
      refuse("line ", line_, ": values are nested more than ", deepest, " deep; flatten them");
    if (open_.empty()) lines_.try_emplace("", line_);
    open_.push_back({open_.empty() ? "" : open_.back().path + '/' + open_.back().key, c == '{'});
  }

  void begin_item(Open& open, size_t start) {
    if (++values_ > most_values)
      refuse("line ", line_, ": there are over ", most_values, " values, the limit; write the cases as matrices");
    open.key = open.is_object ? tidy_key(start) : std::to_string(open.count);
    if (++open.count > most_keys && open.is_object)
      refuse("line ", line_, ": an object has over ", most_keys, " keys; see docs/suites.md for those that exist");
    const auto [earlier, is_new] = lines_.try_emplace(open.path + '/' + open.key, line_);
    if (!is_new && open.is_object) {
      refuse("line ", line_, ": the key ", quote(open.key), " is given twice in one object, first on line ",
             earlier->second, "; keep one");
    }
  }

  std::string tidy_key(size_t start) {
    const size_t length = at_ - start;
    if (text_[start] != '"') refuse("line ", line_, ": a key must be in double quotes; write \"layout\": ...");
    if (length > longest_key) refuse("line ", line_, ": a key has over ", longest_key, " bytes; shorten it");
    const Json parsed = Json::parse(text_.substr(start, length), nullptr, /*allow_exceptions=*/false);
    if (!parsed.is_string()) return text_.substr(start, length);
    std::string key = lower(trim(parsed.get<std::string>()));
    std::string written = dump(key);
    written.resize(length, ' ');
    text_.replace(start, length, written);
    return key;
  }

  std::string& text_;
  size_t at_ = 0;
  int line_ = 1;
  char previous_ = ',';
  size_t comma_ = 0;
  bool follows_value_ = false;
  size_t values_ = 0;
  std::vector<Open> open_;
  std::map<std::string, int> lines_;
};

/// The library's message without its code, as in "line 3, column 5: syntax error ...".
std::string describe(const Json::exception& error, const std::string& text) {
  std::string message = error.what();
  const size_t place = message.find(" at line ");
  if (place != std::string::npos) return printable(message.substr(place + 4, 300));
  // A number that is too large is named, but not its place.
  message.erase(0, message.find("] ") + 2);
  const std::vector<std::string> parts = split(message, '\'');
  const size_t found = parts.size() == 3 ? text.find(parts[1]) : 0;
  return cat("line ", std::ranges::count(text.substr(0, found), '\n') + 1, ": ", printable(message.substr(0, 300)));
}

}  // namespace

std::string plain_text(const std::string& bytes) {
  std::string text = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff") ? from_utf16(bytes) : bytes;
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  if (const size_t zero = text.find('\0'); zero != std::string::npos) {
    refuse("line ", std::ranges::count(text.substr(0, zero), '\n') + 1,
           ": there is a zero byte, as in UTF-32, in UTF-16 with no byte-order mark, or in a file that is no text; "
           "save it as UTF-8");
  }
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\r') text[i] = text[i + 1] == '\n' ? ' ' : '\n';
  }
  return text;
}

int Document::line(std::string path) const {
  while (!path.empty() && !lines.contains(path)) path.resize(path.rfind('/'));
  return lines.contains(path) ? lines.at(path) : 1;
}

Document parse_document(const std::string& bytes) {
  if (bytes.size() > largest_document)
    refuse("it is over ", largest_document, " bytes, the limit; write its cases as matrices");
  std::string text = plain_text(bytes);
  std::map<std::string, int> lines = Tidier(text).run();
  try {
    return {Json::parse(text), std::move(lines)};
  } catch (const Json::exception& error) {
    const std::string problem = describe(error, text);
    refuse(problem, problem.find("UTF-8") != std::string::npos
                        ? ". Save the file as UTF-8"
                        : ". A suite is JSON, with comments and trailing commas allowed; correct the text there");
  }
}

}  // namespace isograd
