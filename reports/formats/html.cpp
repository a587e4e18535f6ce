// The page is a script that draws from data. Text reaches it only as JSON, and leaves it only as text nodes.

#include <cmath>

#include "harness/support/text.hpp"
#include "reports/compare/environment.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

/// With no "<" in it, nothing can end the element early.
std::string data_element(const std::string& id, const Json& data) {
  return fmt::format("<script type=\"application/json\" id=\"{}\">{}</script>\n", id,
                     join(split(dump(data), '<'), "\\u003c"));
}

/// A chart shows no more, and a page with a thousand cases is mostly such numbers.
void shorten_numbers(Json& json) {
  if (json.is_number_float() && std::isnormal(json.get<double>()))
    json = std::strtod(significant(json.get<double>(), 4).c_str(), nullptr);
  if (!json.is_structured()) return;
  for (Json& item : json) shorten_numbers(item);
}

/// What only the view of one case needs, which the page parses once that case is chosen.
Json take_details(Json& c) {
  Json details;
  for (const char* key : {"checks", "gradients", "ranks", "curve", "experts", "config"}) {
    details[key] = std::move(c[key]);
    c.erase(key);
  }
  for (Json& rank : details["ranks"]) {
    rank.erase("groups");
    if (&rank != &details["ranks"].front()) rank.erase("unmeasured");
  }
  for (const char* key : {"gradients", "ranks"}) shorten_numbers(details[key]);
  details["unmeasured"] = std::move(c["metrics"]["unmeasured"]);
  c["metrics"].erase("unmeasured");
  return details;
}

std::string page(const std::string& data) {
  return fmt::format(
      "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n<meta name=\"viewport\" "
      "content=\"width=device-width, initial-scale=1\">\n<meta http-equiv=\"Content-Security-Policy\" "
      "content=\"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:\">\n<link "
      "rel=\"icon\" href=\"data:,\">\n<title>isograd</title>\n<style>\n{}</style>\n</head>\n<body>\n<main><p>This page "
      "draws itself with a script. If your CI's viewer blocks that, save the file and open "
      "it.</p></main>\n{}<script>\n\"use strict\";\n{}</script>\n</body>\n</html>\n",
      page_style, data, page_script);
}

}  // namespace

std::string html_text(const Report& report) {
  Json cases = Json::array();
  std::string details;
  for (const CaseResult& result : report.cases) {
    Json c = encode(result);
    c["outcome"] = outcome_text(result);
    c["headline"] = headline(result.verdict);
    if (result.shrink) c["shrink"]["summary"] = shrink_summary(result);
    if (result.triage) c["triage"]["exclude_line"] = exclude_line(*result.triage);
    if (result.tune)
      c["tune"].update({{"summary", tune_summary(result)}, {"table", layouts_table(*result.tune).rows()}});
    details += data_element(fmt::format("details-{}", cases.size()), take_details(c));
    cases.push_back(std::move(c));
  }
  const Json run = {{"suite", report.suite},
                    {"shard", encode(report.shard)},
                    {"started", report.started},
                    {"status", report.summary.exit_status},
                    {"word", verdict_word(report.summary.exit_status)},
                    {"summary", summary_line(report.summary)},
                    {"environment", environment_facts(report)},
                    {"cases", std::move(cases)}};
  return page(data_element("run", run) + details);
}

std::string html_text(const Comparison& comparison) {
  Json data = encode(comparison);
  data["word"] = verdict_word(comparison);
  data["is_noisy"] = comparison.has(Code::TooNoisy);
  data["configurations"] = configurations_table(comparison).rows();
  for (size_t run = 0; run < comparison.runs.size(); ++run)
    data["runs"][run]["summary"] = summary_line(comparison.runs[run].summary);
  for (size_t index = 0; index < comparison.cases.size(); ++index) {
    for (const Finding& finding : comparison.cases[index].findings) {
      if (finding.code == Code::NewFailure || finding.code == Code::StillFailing || finding.code == Code::Vanished)
        data["cases"][index]["breakdown"] = finding.code.text();
    }
  }
  return page(data_element("comparison", data));
}

}  // namespace isograd
