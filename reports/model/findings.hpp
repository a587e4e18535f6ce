#pragma once

#include <span>

#include "harness/support/fields.hpp"

namespace isograd {

enum class Code {
#define FINDING(name, ...) name,
#include "reports/model/findings.def"
#undef FINDING
};

/// What a finding usually does to its case. A failure gives the exit status 1, and the last two give 3.
enum class Severity { Warning, Fail, Error, Unsupported };

struct FindingKind {
  std::string_view code;
  Severity severity;
  std::string_view meaning;
  std::string_view fix;
};

/// In the order of Code.
std::span<const FindingKind> finding_catalogue();

/// A code as files have it. One that is read from a file need not be in the catalogue, and then counts as an error.
class FindingCode {
 public:
  FindingCode() = default;
  FindingCode(Code code) : text_(finding_catalogue()[static_cast<size_t>(code)].code) {}

  const std::string& text() const { return text_; }
  Severity severity() const;
  friend bool operator==(const FindingCode&, const FindingCode&) = default;

  friend void to_json(Json& json, const FindingCode& code) { json = code.text_; }
  friend void from_json(const Json& json, FindingCode& code) { json.get_to(code.text_); }

 private:
  std::string text_;
};

struct Finding {
  FindingCode code;
  std::string message;
  std::vector<int> ranks = {};
  Strings tensors = {};
  std::optional<int> step = {};
  std::string details = {};  ///< Lines to show as they are, such as the end of a rank's output.
  bool warning = code.severity() == Severity::Warning;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(code, message, ranks, tensors, step, details, warning); }
};

/// What was found, and where.
struct Sighting {
  Code code;
  std::optional<int> step = {};
  std::vector<int> ranks = {};
  Strings tensors = {};
};

template <class... Values>
Finding finding_of(const Sighting& seen, fmt::format_string<Values...> message, Values&&... values) {
  return {seen.code, fmt::format(message, std::forward<Values>(values)...), seen.ranks, seen.tensors, seen.step};
}

/// A finding that ends the work in hand.
class FindingError : public std::runtime_error {
 public:
  explicit FindingError(const Finding& finding)
      : std::runtime_error(finding.message), finding_(std::make_shared<Finding>(finding)) {}
  const Finding& finding() const { return *finding_; }

 private:
  std::shared_ptr<Finding> finding_;  ///< Shared, so that copying the exception cannot throw.
};

}  // namespace isograd
