#include "harness/support/text.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

/// For an attribute or an element. XML has no way to write most control characters, or U+FFFE and U+FFFF.
std::string xml_escaped(std::string_view text) {
  static const std::map<std::string_view, std::string_view> entities = {{"&", "&amp;"},
                                                                        {"<", "&lt;"},
                                                                        {">", "&gt;"},
                                                                        {"\"", "&quot;"},
                                                                        {"\xef\xbf\xbe", "\\ufffe"},
                                                                        {"\xef\xbf\xbf", "\\uffff"}};
  Strings lines;
  for (const std::string& line : split(text, '\n')) {
    const std::string plain = printable(line);
    std::string& out = lines.emplace_back();
    for (std::string_view rest = plain; !rest.empty();) {
      const auto known =
          std::ranges::find_if(entities, [&](const auto& entry) { return rest.starts_with(entry.first); });
      out += known == entities.end() ? rest.substr(0, 1) : known->second;
      rest.remove_prefix(known == entities.end() ? 1 : known->first.size());
    }
  }
  return join(lines, "\n");
}

struct TestCase {
  std::string group;
  std::string name;
  double seconds = 0;
  std::string element = {};  ///< "failure", "error" or "skipped"; empty for a pass.
  std::string type = {};
  std::string message = {};
  std::string text = {};
};

std::string lines_of(const std::vector<Finding>& findings) {
  std::string text;
  for (const Finding& finding : findings)
    text += fmt::format("{}{}: {}\n{}{}", finding.warning ? "warning: " : "", finding.code.text(), finding.message,
                        finding.details, finding.details.empty() ? "" : "\n");
  return text;
}

std::string document(const std::string& name, const std::string& started, const std::vector<TestCase>& cases) {
  std::string body;
  double seconds = 0;
  for (const TestCase& c : cases) {
    seconds += c.seconds;
    body += fmt::format(R"(    <testcase classname="{}" name="{}" time="{}">)", xml_escaped(c.group),
                        xml_escaped(c.name), fixed(c.seconds, 3));
    if (!c.element.empty()) {
      body += fmt::format(R"(<{}{} message="{}">{}</{}>)", c.element,
                          c.element == "skipped" ? "" : fmt::format(R"( type="{}")", xml_escaped(c.type)),
                          xml_escaped(c.message), xml_escaped(c.text), c.element);
    } else if (!c.text.empty()) {
      body += fmt::format("<system-out>{}</system-out>", xml_escaped(c.text));
    }
    body += "</testcase>\n";
  }
  const auto count = [&](const char* element) { return std::ranges::count(cases, element, &TestCase::element); };
  const std::string head =
      fmt::format(R"( name="{}" tests="{}" failures="{}" errors="{}" skipped="{}" time="{}")", xml_escaped(name),
                  cases.size(), count("failure"), count("error"), count("skipped"), fixed(seconds, 3));
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites{}>\n  <testsuite{} timestamp=\"{}\">\n{}  "
      "</testsuite>\n</testsuites>\n",
      head, head, xml_escaped(started.substr(0, 19)), body);
}

TestCase test_case(const CaseResult& result) {
  const Status status = result.verdict.status;
  TestCase c{fmt::format("isograd.{}", result.engine), result.id, result.seconds};
  c.text = lines_of(result.verdict.findings);
  if (result.as_expected && status == Status::Pass) return c;
  const Finding* cause = result.verdict.cause();
  c.type = cause != nullptr ? cause->code.text() : "unexpected-pass";
  c.message = cause != nullptr ? fmt::format("{}: {}", cause->code.text(), cause->message) : "it passed.";
  if (result.expected != Status::Pass) {
    const std::string expectation =
        fmt::format("the suite expects {}: {}", status_name(result.expected), result.expected_reason);
    c.message = result.as_expected ? expectation : fmt::format("{} But {}", c.message, expectation);
    c.text += expectation + '\n';
  }
  c.text += fmt::format("reproduce: {}\n", result.reproduce);
  // A known failure, or a case that cannot run, has shown nothing to be right.
  c.element = status == Status::Pass || status == Status::Fail ? "failure" : "error";
  if (result.as_expected) c.element = "skipped";
  return c;
}

TestCase test_case(const std::string& group, const std::string& name, const std::vector<Finding>& findings) {
  TestCase c{.group = group, .name = name, .text = lines_of(findings)};
  const auto cause = std::ranges::find(findings, false, &Finding::warning);
  if (cause == findings.end()) return c;
  c.element = has_regression(findings) ? "failure" : "error";
  c.type = cause->code.text();
  c.message = fmt::format("{}: {}", cause->code.text(), cause->message);
  return c;
}

}  // namespace

std::string junit_text(const Report& report) {
  std::vector<TestCase> cases;
  for (const CaseResult& result : report.cases) cases.push_back(test_case(result));
  // Otherwise a run that was cut short would be all green.
  const std::string line = summary_line(report.summary);
  if (!report.is_whole() || cases.empty())
    cases.push_back({"isograd", "all cases ran", 0, "error", "stopped", line, line});
  return document(fmt::format("isograd {}", report.suite), report.started, cases);
}

std::string junit_text(const Comparison& comparison) {
  std::vector<TestCase> cases = {test_case("isograd.compare", "the run as a whole", comparison.findings)};
  cases.front().text += comparison.verdict;
  if (comparison.gate_status == ExitStatus::NoVerdict) {
    cases.front().element = "error";
    cases.front().type = "no-verdict";
    cases.front().message = comparison.verdict;
  }
  for (const ComparedCase& compared : comparison.cases) {
    if (!compared.runs.back() && !compared.is_stopped()) continue;
    TestCase& c = cases.emplace_back(test_case("isograd.compare.cases", compared.id, compared.findings));
    if (compared.speed) c.text += fmt::format("speed: {}\n", change_text(*compared.speed, "faster", "slower"));
    if (compared.is_stopped()) c.text += fmt::format("reproduce: {}\n", compared.reproduce);
    if (compared.is_stopped() || (compared.speed && compared.speed->trend != Change::Trend::Noisy)) continue;
    c.element = "skipped";
    c.message = compared.speed ? "its speed is too noisy to say" : "its speed was not compared";
  }
  return document("isograd compare", comparison.runs.back().started, cases);
}

}  // namespace isograd
