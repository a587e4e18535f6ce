#pragma once

#include <map>
#include <optional>
#include <type_traits>
#include <vector>

#include "harness/support/json.hpp"
#include "harness/support/range.hpp"
#include "harness/support/text.hpp"

// JSON for plain structs, in both directions from one list:
//
//   static void fields(auto& self, auto& field) {
//     ISOGRAD_FIELDS(rank, step);  // Under the members' own names.
//     field("case", self.config);
//   }
//
// On reading, a key may be absent only if its member is a std::optional, or if it is listed as optional.

namespace isograd {

#define ISOGRAD_FIELD(member) field(#member, self.member);
#define ISOGRAD_FIELDS(...) NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ISOGRAD_FIELD, __VA_ARGS__))
#define ISOGRAD_OPTIONAL_FIELD(member) field(#member, self.member, may_be_absent);
#define ISOGRAD_OPTIONAL_FIELDS(...) NLOHMANN_JSON_EXPAND(NLOHMANN_JSON_PASTE(ISOGRAD_OPTIONAL_FIELD, __VA_ARGS__))

constexpr bool may_be_absent = true;

template <class T>
constexpr bool is_optional = false;
template <class T>
constexpr bool is_optional<std::optional<T>> = true;
template <class T>
constexpr bool is_vector = false;
template <class T>
constexpr bool is_vector<std::vector<T>> = true;

struct FieldWriter {
  template <class T>
  void operator()(const char* key, const T& value, bool optional = false);

  Json json = Json::object();
};

struct FieldReader {
  template <class T>
  void operator()(const char* key, T& value, bool optional = false);

  const Json& json;
};

template <class T>
concept HasFields = requires(const T& value, FieldWriter& writer) { T::fields(value, writer); };

template <class T>
Json encode(const T& value) {
  if constexpr (HasFields<T>) {
    FieldWriter writer;
    T::fields(value, writer);
    return std::move(writer.json);
  } else if constexpr (is_optional<T>) {
    return value ? encode(*value) : Json();
  } else if constexpr (is_vector<T>) {
    Json list = Json::array();
    for (const auto& item : value) list.push_back(encode(item));
    return list;
  } else if constexpr (std::is_same_v<T, Range>) {
    return Json::array({value.begin, value.end});
  } else {
    return Json(value);
  }
}

/// Throws Json::exception on a missing key or a wrong type.
template <class T>
T decode(const Json& json) {
  T value{};
  if constexpr (HasFields<T>) {
    FieldReader reader{json};
    T::fields(value, reader);
  } else if constexpr (is_optional<T>) {
    if (!json.is_null()) value = decode<typename T::value_type>(json);
  } else if constexpr (is_vector<T>) {
    for (const Json& item : json.get_ref<const Json::array_t&>()) value.push_back(decode<typename T::value_type>(item));
  } else if constexpr (std::is_same_v<T, Range>) {
    value = {json.at(0).get<int64_t>(), json.at(1).get<int64_t>()};
  } else if constexpr (std::is_same_v<T, double>) {
    value = number_or_nan(json);
  } else {
    value = json.get<T>();
  }
  return value;
}

template <class T>
void FieldWriter::operator()(const char* key, const T& value, bool /*optional*/) {
  json[key] = encode(value);
}

template <class T>
void FieldReader::operator()(const char* key, T& value, bool optional) {
  if (json.contains(key) || !(optional || is_optional<T>)) value = decode<T>(json.at(key));
}

}  // namespace isograd
