#include "harness/spec/matrix.hpp"

#include <algorithm>

#include "harness/spec/case.hpp"
#include "harness/spec/key_reader.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

constexpr size_t most_exclusions = 100;
constexpr size_t longest_value = 16384;

/// Equal for values that differ only in how they are typed.
std::string canonical(const std::string& key, const Json& value) {
  std::string text = value.is_string() ? trim(value.get<std::string>()) : dump(value);
  if (key == "name" || key == "data" || key == "freeze") return text;
  if (key == "layout" || key == "resume_from") return join(layout_items(text), ",");
  if (const std::optional<int64_t> whole = parse_whole(text)) return std::to_string(*whole);
  if (const std::optional<double> number = parse_real(text)) return dump(*number);
  if (const std::optional<bool> flag = parse_switch(text)) return *flag ? "1" : "0";
  return lower(text);
}

class Expansion {
 public:
  Expansion(const std::string& path, const Document& document) : path_(path), document_(document) {}

  std::vector<WrittenCase> run(const Json& entry) {
    Strings known = case_keys();
    append(known, {"matrix", "exclude"});
    require_keys(entry, path_, document_, known, "a case");
    Json base = entry;
    base.erase("matrix");
    base.erase("exclude");
    cases_.emplace_back().take(base, path_, document_);
    const Json matrix = entry.value("matrix", Json::object());
    if (!matrix.is_object())
      reject("/matrix", R"(matrix is {}, but must be an object; write {{"layout": [...]}})", quote(dump(matrix)));
    for (const auto& axis : matrix.items()) multiply(axis.key(), choices(axis.key(), axis.value()));
    exclude(entry.value("exclude", Json::array()));
    return std::move(cases_);
  }

 private:
  template <class... Values>
  [[noreturn]] void reject(const std::string& inner, fmt::format_string<Values...> message, Values&&... values) const {
    refuse("line {}: {}", document_.line(path_ + inner), fmt::format(message, std::forward<Values>(values)...));
  }

  /// An axis named after a key lists that key's values. Any other axis lists objects, each with several keys.
  std::vector<WrittenCase> choices(const std::string& axis, const Json& values) const {
    const std::string inner = "/matrix/" + axis;
    if (!values.is_array() || values.empty()) {
      reject(inner, "matrix axis {} is {}, but must list one value or more; write [...]", quote(axis),
             quote(dump(values)));
    }
    std::vector<WrittenCase> all;
    for (const Json& value : values) {
      const std::string path = fmt::format("{}{}/{}", path_, inner, all.size());
      if (value.is_object() && axis != "expect") {
        require_keys(value, path, document_, case_keys(), "a case");
        all.emplace_back().take(value, path, document_);
      } else if (contains(case_keys(), axis)) {
        all.emplace_back().set(axis, value, document_.line(path));
      } else {
        reject(inner, "matrix axis {} is not a key of a case, and does not list objects; {}", quote(axis),
               suggest(axis, case_keys()));
      }
    }
    return all;
  }

  void multiply(const std::string& axis, const std::vector<WrittenCase>& choices) {
    std::vector<WrittenCase> wider;
    for (WrittenCase& written : cases_) {
      // Many axes of one value must not copy every case each time.
      wider.insert(wider.end(), choices.size() - 1, written);
      wider.push_back(std::move(written));
      size_t place = wider.size() - choices.size();
      for (const WrittenCase& choice : choices) {
        WrittenCase& next = wider[place++];
        for (const auto& [key, line] : choice.lines) {
          if (!next.lines.emplace(key, line).second) {
            reject("/matrix/" + axis, "the key {} is given twice, by the matrix and beside it or by two axes; keep one",
                   quote(key));
          }
        }
        next.keys.update(choice.keys);
      }
    }
    cases_ = std::move(wider);
  }

  void exclude(const Json& exclusions) {
    if (!exclusions.is_array())
      reject("/exclude", "exclude is {}, but must be a list; write [{{...}}]", quote(dump(exclusions)));
    if (exclusions.size() > most_exclusions)
      reject("/exclude", "there are over {} exclusions, the limit; split the matrix", most_exclusions);
    for (size_t index = 0; index < exclusions.size(); ++index) {
      const Json& exclusion = exclusions[index];
      const std::string inner = fmt::format("/exclude/{}", index);
      require_keys(exclusion, path_ + inner, document_, case_keys(), "an exclusion");
      const auto removed = std::erase_if(cases_, [&](const WrittenCase& written) {
        bool matches = true;
        for (const auto& [key, value] : exclusion.items())
          matches = matches && written.keys.contains(key) && canonical(key, written.keys[key]) == canonical(key, value);
        return matches;
      });
      if (removed == 0)
        reject(inner, "exclusion {} removes no case of its matrix; correct or remove it", printable(dump(exclusion)));
    }
  }

  const std::string& path_;
  const Document& document_;
  std::vector<WrittenCase> cases_;
};

}  // namespace

void WrittenCase::set(const std::string& key, const Json& value, int line) {
  // A matrix copies it into each of its cases.
  if (dump(value).size() > longest_value)
    refuse("line {}: {} has over {} bytes, the limit; shorten it", line, key, longest_value);
  keys[key] = value;
  lines[key] = line;
}

void WrittenCase::take(const Json& object, const std::string& path, const Document& document) {
  for (const auto& [key, value] : object.items()) set(key, value, document.line(path + '/' + key));
}

void require_keys(const Json& object, const std::string& path, const Document& document, const Strings& known,
                  const std::string& what) {
  try {
    require_keys(object, known, what);
  } catch (const KeyError& error) {
    refuse("line {}: {}", document.line(path + '/' + error.key()), error.what());
  }
}

size_t matrix_size(const Json& entry) {
  size_t size = 1;
  if (!entry.contains("matrix")) return size;
  for (const Json& values : entry["matrix"])
    size = std::min(size * std::max<size_t>(values.size(), 1), 100 * most_cases);
  return size;
}

std::vector<WrittenCase> expand_entry(const Json& entry, const std::string& path, const Document& document) {
  if (matrix_size(entry) > most_cases) {
    refuse("line {}: the matrix expands to more than {} cases, the limit; split the suite",
           document.line(path + "/matrix"), most_cases);
  }
  return Expansion(path, document).run(entry);
}

}  // namespace isograd
