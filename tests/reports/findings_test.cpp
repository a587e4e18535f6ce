#include <gmock/gmock.h>

#include "harness/support/text.hpp"
#include "reports/model/result.hpp"

namespace isograd {
namespace {

TEST(Findings, TheDocsTablesAreTheCatalogue) {
  std::vector<std::string> documented = split(read_file("docs/findings.md"), '\n');
  std::erase_if(documented, [](const std::string& line) { return !line.starts_with("| `"); });
  std::vector<std::string> rows;
  std::set<std::string_view> codes;
  for (const auto& [code, severity, meaning, fix] : finding_catalogue()) {
    constexpr std::array exit_statuses = {"warning", "1", "3", "3"};
    rows.push_back(
        fmt::format("| `{}` | {} | {} | {} |", code, exit_statuses.at(static_cast<size_t>(severity)), meaning, fix));
    EXPECT_TRUE(codes.insert(code).second) << code;
  }
  EXPECT_EQ(join(documented, "\n"), join(rows, "\n"));
}

TEST(Findings, TheSeverityGivesTheStatusAndTheExitStatus) {
  const auto outcome = [](Code code) {
    CaseResult result;
    result.conclude(Verdict::without_evidence({code, {}}));
    return std::pair(result.verdict.status, Summary::of({&result}, 1).exit_status);
  };
  EXPECT_EQ(outcome(Code::IdleRanks), std::pair(Status::Fail, ExitStatus::Failed));
  EXPECT_EQ(outcome(Code::Hang), std::pair(Status::Error, ExitStatus::NoVerdict));
  EXPECT_EQ(outcome(Code::Unsupported), std::pair(Status::Unsupported, ExitStatus::NoVerdict));
  EXPECT_TRUE((Finding{Code::DropoutOff, {}}.warning));
}

TEST(Findings, ACodeThatIsNotInTheCatalogueIsReadAndWrittenAsItIs) {
  Json saved = encode(Finding{Code::Hang, {}});
  saved["code"] = "from-a-later-release";
  EXPECT_EQ(encode(decode<Finding>(saved)), saved);
}

}  // namespace
}  // namespace isograd
