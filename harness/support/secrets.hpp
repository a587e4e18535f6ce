#pragma once

#include <map>

#include "harness/support/json.hpp"
#include "harness/support/lists.hpp"

namespace isograd {

/// The credentials in a command line and an environment. Reports get published, so each is written as $NAME there.
class Secrets {
 public:
  Secrets(const Strings& arguments, const std::map<std::string, std::string>& variables);
  /// Those of this process.
  static const Secrets& own();

  bool empty() const { return secrets_.empty(); }
  std::string hide(std::string_view text) const;
  /// In all its strings. A list may be a command's words.
  void hide_in(Json& json) const;
  /// For a POSIX shell, in which it runs if the variables are set.
  std::string shell_command(const Strings& words) const;

 private:
  struct Secret {
    std::string value;
    std::string name;
    std::string option;  ///< A value that is short enough to be other text too is hidden only after this.
  };

  void find_in(const Strings& words);
  void find_by_shape(const std::string& word);
  void find_in_pairs(const std::string& word);
  void find_in_urls(const std::string& word);
  void add(const std::string& value, const std::string& option);
  /// Plain text and the names of secrets, in turn. `before` is the word before the text.
  Strings cut(std::string_view text, std::string_view before) const;

  std::vector<Secret> secrets_;
};

}  // namespace isograd
