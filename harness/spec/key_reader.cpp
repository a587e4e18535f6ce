#include "harness/spec/key_reader.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace isograd {

std::optional<double> parse_real(const std::string& text) {
  std::string digits = trim(text);
  if (digits.starts_with('+')) digits.erase(0, 1);
  double value = 0;
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  return error == std::errc{} && stop == end && std::isfinite(value) ? std::optional(value) : std::nullopt;
}

std::optional<int64_t> parse_whole(const std::string& text) {
  if (const std::optional<int64_t> exact = parse_integer(text)) return exact;
  const double value = parse_real(text).value_or(0.5);
  // In much of the world 1.000 is a thousand.
  if (std::abs(value) > 1e15 || value != std::floor(value) || trim(text).ends_with(".000")) return std::nullopt;
  return static_cast<int64_t>(value);
}

std::optional<bool> parse_switch(const std::string& text) {
  const std::string word = lower(trim(text));
  if (word == "true" || word == "on" || word == "yes" || word == "1") return true;
  if (word == "false" || word == "off" || word == "no" || word == "0") return false;
  return std::nullopt;
}

void require_keys(const Json& object, const Strings& known, const std::string& what) {
  if (!object.is_object()) {
    throw KeyError("", fmt::format(R"({} is {}, but must be an object; write {{"{}": ...}})", what, quote(dump(object)),
                                   known.front()));
  }
  for (const auto& item : object.items()) {
    if (!contains(known, item.key()))
      throw KeyError(item.key(),
                     fmt::format("{} is not a key of {}; {}", quote(item.key()), what, suggest(item.key(), known)));
  }
}

std::string KeyReader::spelled(const std::string& key) const {
  return raw(key).is_string() ? trim(raw(key).get<std::string>()) : dump(raw(key));
}

void KeyReader::reject(const std::string& key, const std::string& rule) const {
  const bool list = raw(key).is_array();
  blame(key, "{} is {}, which it cannot be; {}{}", key, list ? "a list" : quote(spelled(key)), rule,
        list ? ", or move the list into \"matrix\"" : "");
}

void KeyReader::record(const std::string& key, const Json& value, bool is_default) {
  resolved_[key] = value;
  std::erase(chosen_, key);
  if (!is_default) chosen_.push_back(key);
}

int64_t KeyReader::integer(const std::string& key, int64_t fallback, int64_t least, int64_t most) {
  int64_t value = fallback;
  if (has(key)) {
    value = parse_whole(spelled(key)).value_or(least - 1);
    if (value < least || value > most) reject(key, fmt::format("use a whole number from {} to {}", least, most));
  }
  record(key, value, value == fallback);
  return value;
}

double KeyReader::real(const std::string& key, double fallback, double least, double most) {
  double value = fallback;
  if (has(key)) {
    value = parse_real(spelled(key)).value_or(least - 1);
    if (value < least || value > most) reject(key, fmt::format("use a number from {:g} to {:g}", least, most));
  }
  record(key, value, value == fallback);
  return value;
}

bool KeyReader::boolean(const std::string& key, bool fallback) {
  bool value = fallback;
  if (has(key)) {
    const std::optional<bool> given = parse_switch(spelled(key));
    if (!given) reject(key, "use true or false");
    value = *given;
  }
  record(key, value, value == fallback);
  return value;
}

std::string KeyReader::text(const std::string& key, const std::string& fallback) {
  if (has(key) && !raw(key).is_string()) reject(key, "use text in double quotes");
  std::string value = has(key) ? raw(key).get<std::string>() : fallback;
  if (printable(value) != value) reject(key, "remove the control characters and invalid UTF-8");
  record(key, value, value == fallback);
  return value;
}

std::string KeyReader::prose(const std::string& key) {
  if (has(key) && !raw(key).is_string()) reject(key, "use text in double quotes");
  Strings lines = split(has(key) ? trim(raw(key).get<std::string>()) : "", '\n');
  for (std::string& line : lines) {
    line = join(split(trim(line), '\t'), " ");
    if (printable(line) != line) reject(key, "remove the control characters and invalid UTF-8");
  }
  return join(lines, "\n");
}

Strings KeyReader::texts(const std::string& key) {
  Strings values;
  if (has(key)) {
    for (const Json& item : raw(key).is_array() ? raw(key) : Json::array({raw(key)})) {
      if (!item.is_string())
        blame(key, "{} holds {}, which is not text; use a list of strings", key, quote(dump(item)));
      values.push_back(item.get<std::string>());
    }
  }
  record(key, values, values.empty());
  return values;
}

size_t KeyReader::choice(const std::string& key, const Strings& choices, size_t fallback) {
  size_t index = fallback;
  if (has(key)) {
    index = static_cast<size_t>(std::ranges::find(choices, lower(spelled(key))) - choices.begin());
    if (index == choices.size()) reject(key, suggest(spelled(key), choices));
  }
  record(key, choices[index], index == fallback);
  return index;
}

double parse_share(const std::string& option, const std::string& given) {
  std::string text = trim(given);
  const bool is_percent = text.ends_with('%');
  if (is_percent) text.pop_back();
  const double share = parse_real(text).value_or(-1) / (is_percent ? 100 : 1);
  if (share < 0 || share >= 1) refuse("{} is {}, but it is a share below 1; write 0.1 or 10%", option, quote(given));
  return share;
}

}  // namespace isograd
