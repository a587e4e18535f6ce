#include "harness/spec/document.hpp"

#include <algorithm>
#include <vector>

#include <sstream>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

constexpr size_t deepest = 16;
constexpr size_t most_keys = 256;
constexpr size_t longest_key = 256;
constexpr size_t most_values = 250000;

/// The library reads comments, but neither trailing commas nor the spaces that web pages have, so these become plain
/// spaces.
void blank_extras(std::string& text) {
  size_t previous = 0;  // The last character that counts.
  bool trails = false;  // It is a comma after a value.
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = std::string_view(text).substr(at);
    if (rest.starts_with("//")) {
      at = std::min(text.find('\n', at), text.size());
    } else if (rest.starts_with("/*")) {
      at = std::min(text.find("*/", at + 2), text.size()) + 1;
    } else if (const size_t blank = blank_length(rest); blank > 1) {
      text.replace(at, blank, blank, ' ');
    } else if (blank == 0) {
      if (trails && (rest[0] == '}' || rest[0] == ']')) text[previous] = ' ';
      trails = rest[0] == ',' && std::string_view("[{,:").find(text[previous]) == std::string_view::npos;
      previous = at;
      if (rest[0] != '"') continue;
      for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
    }
  }
}

/// Builds a document from the library's events, with each value's line, and holds it to the limits.
class Builder : public Json::json_sax_t {
 public:
  explicit Builder(const std::string& text) : text_(text), input_(text) {}

  Document build() {
    Json::sax_parse(input_, this, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
    return std::move(document_);
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(value); }
  bool binary(binary_t& value) override { return add(value); }
  bool start_object(size_t /*size*/) override { return add(Json::object()); }
  bool start_array(size_t /*size*/) override { return add(Json::array()); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }

  bool key(string_t& given) override {
    const auto& [object, path] = open_.back();
    if (given.size() > longest_key) refuse("line {}: a key has over {} bytes; shorten it", line(), longest_key);
    if (object->size() == most_keys)
      refuse("line {}: an object has over {} keys; see docs/suites.md for those that exist", line(), most_keys);
    const std::string& key = key_.emplace(lower(trim(given)));
    const int first = document_.lines.try_emplace(path + '/' + key, line()).first->second;
    if (!object->contains(key)) return true;
    refuse("line {}: the key {} is given twice in one object, first on line {}; keep one", line(), quote(key), first);
  }

  bool parse_error(size_t position, const std::string& token, const Json::exception& error) override {
    const size_t at = std::clamp<size_t>(position, 1, text_.size() + 1) - 1;
    const auto sees = [&](const char* word) { return text_.substr(at).starts_with(word); };
    if (std::ranges::any_of(std::array{"'", "“", "”", "„", "‘"}, sees))
      refuse(R"(line {}: text must be in straight double quotes; write "...")", line());
    if (sees("#")) refuse("line {}: # starts no comment here; write //", line());
    if (!open_.empty() && open_.back().first->is_object() && !key_ &&
        std::isalpha(static_cast<unsigned char>(text_[at])) != 0)
      refuse(R"(line {}: a key must be in double quotes; write "layout": ...)", line());
    // The library puts its own code before the reason, and for an error of syntax the place too.
    const std::string said = error.what();
    const std::string reason = said.substr(said.find(error.id < 200 ? ": " : "] ") + 2, 300);
    refuse("line {}, column {}: {}. {}", line(), at - text_.substr(0, at).rfind('\n'), printable(reason),
           printable(token) != token
               ? "Save the file as UTF-8"
               : "A suite is JSON, with comments and trailing commas allowed; correct the text there");
  }

 private:
  /// Of the token that the library has just read. It reads one character past a number.
  int line() {
    for (const auto read = input_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in); counted_ + 1 < read; ++counted_)
      line_ += static_cast<int>(text_[counted_] == '\n');
    return line_;
  }

  bool add(Json value) {
    if (document_.lines.size() > most_values)
      refuse("line {}: there are over {} values, the limit; write the cases as matrices", line(), most_values);
    Json* place = &document_.root;
    std::string path;
    if (!open_.empty()) {
      Json& parent = *open_.back().first;
      path = open_.back().second + '/' + key_.value_or(std::to_string(parent.size()));
      place = key_ ? &parent[*key_] : &parent.emplace_back();
    }
    key_.reset();
    document_.lines.try_emplace(path, line());
    *place = std::move(value);
    if (place->is_structured()) open_.emplace_back(place, path);
    if (open_.size() > deepest + 1)
      refuse("line {}: values are nested more than {} deep; flatten them", line(), deepest);
    return true;
  }

  const std::string& text_;
  std::istringstream input_;
  std::streamoff counted_ = 0;
  int line_ = 1;
  Document document_{};
  std::vector<std::pair<Json*, std::string>> open_;  ///< The lists and objects that have not ended, with their paths.
  std::optional<std::string> key_;                   ///< Of the value that comes next.
};

}  // namespace

int Document::line(std::string path) const {
  while (!path.empty() && !lines.contains(path)) path.resize(path.rfind('/'));
  return lines.contains(path) ? lines.at(path) : 1;
}

Document parse_document(const std::string& bytes) {
  if (bytes.size() > largest_document)
    refuse("it is over {} bytes, the limit; write its cases as matrices", largest_document);
  std::string text = plain_text(bytes);
  blank_extras(text);
  return Builder(text).build();
}

}  // namespace isograd
