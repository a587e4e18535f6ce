#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/support/error.hpp"
#include "harness/support/json.hpp"

namespace isograd {

/// Bad input that one key is to blame for.
class KeyError : public UsageError {
 public:
  KeyError(const std::string& key, const std::string& message)
      : UsageError(message), key_(std::make_shared<std::string>(key)) {}

  const std::string& key() const { return *key_; }

 private:
  std::shared_ptr<std::string> key_;  ///< Shared, so that copying the exception cannot throw.
};

template <class... Values>
[[noreturn]] void blame(const std::string& key, fmt::format_string<Values...> message, Values&&... values) {
  throw KeyError(key, fmt::format(message, std::forward<Values>(values)...));
}

// Values as people type them.
/// Also "+16", "16.0" and "1e3".
std::optional<int64_t> parse_whole(const std::string& text);
std::optional<double> parse_real(const std::string& text);
/// true, on, yes or 1, and their opposites.
std::optional<bool> parse_switch(const std::string& text);

/// Throws KeyError unless `object` is an object with no keys but these. `what` names it in the message.
void require_keys(const Json& object, const Strings& known, const std::string& what);

/// Reads typed values from a user's object, and records each with its default filled in. Values may be strings, as
/// they are on the command line; null means the default. Every method throws UsageError.
class KeyReader {
 public:
  explicit KeyReader(const Json& given) : given_(given) {}

  bool has(const std::string& key) const { return given_.contains(key) && !given_[key].is_null(); }
  const Json& raw(const std::string& key) const { return given_.at(key); }

  int64_t integer(const std::string& key, int64_t fallback, int64_t least, int64_t most);
  double real(const std::string& key, double fallback, double least, double most);
  bool boolean(const std::string& key, bool fallback);
  std::string text(const std::string& key, const std::string& fallback);
  /// One string, or a list of them.
  /// Text for people, which may have several lines.
  std::string prose(const std::string& key);
  Strings texts(const std::string& key);
  /// Returns the index of the choice.
  size_t choice(const std::string& key, const Strings& choices, size_t fallback = 0);

  void record(const std::string& key, const Json& value, bool is_default);
  const Json& resolved() const { return resolved_; }
  const Strings& chosen() const { return chosen_; }

 private:
  std::string spelled(const std::string& key) const;
  [[noreturn]] void reject(const std::string& key, const std::string& rule) const;

  const Json& given_;
  Json resolved_ = Json::object();
  Strings chosen_;
};

/// From 0.1 or 10%. Throws UsageError, which names the option, unless it is under 1.
double parse_share(const std::string& option, const std::string& given);

}  // namespace isograd
