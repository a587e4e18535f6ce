#include "reports/model/findings.hpp"

namespace isograd {

std::span<const FindingKind> finding_catalogue() {
  static constexpr std::array kinds = {
#define FINDING(name, code, severity, meaning, fix) FindingKind{code, Severity::severity, meaning, fix},
#include "reports/model/findings.def"
#undef FINDING
  };
  return kinds;
}

Severity FindingCode::severity() const {
  const auto kind = std::ranges::find(finding_catalogue(), text_, &FindingKind::code);
  return kind == finding_catalogue().end() ? Severity::Error : kind->severity;
}

}  // namespace isograd
