#include "harness/support/text.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

std::string field_of(const Json& value) {
  if (!value.is_string()) return value.is_null() ? "" : dump(value);
  std::string text = printable(value.get<std::string>());
  // A spreadsheet would run it as a formula, quoted or not.
  if (trim(text).find_first_of("=+-@") == 0) text.insert(0, "'");
  const bool plain = text.find_first_of(",;\"") == std::string::npos;
  return plain ? text : fmt::format(R"("{}")", join(split(text, '"'), "\"\""));
}

std::string line_of(const Json& values) {
  Strings fields;
  for (const Json& value : values) fields.push_back(field_of(value));
  return join(fields, ",") + "\r\n";
}

}  // namespace

std::string csv_text(const Report& report) {
  std::string text = line_of({"id", "engine", "model", "layout", "precision", "world_size", "workload", "status",
                              "as_expected", "finding", "oversubscribed", "tokens_per_second", "peak_memory_bytes",
                              "device_utilisation", "joules_per_token", "mfu", "gradient_error", "reproduce"});
  for (const CaseResult& c : report.cases) {
    const Metrics& metrics = c.verdict.metrics;
    const Finding* cause = c.verdict.cause();
    text += line_of({c.id, c.engine, c.model, c.layout, c.precision, c.world_size, c.workload, c.verdict.status,
                     c.as_expected, cause == nullptr ? "" : cause->code.text(), c.oversubscribed,
                     encode(metrics.tokens_per_second), encode(metrics.peak_memory_bytes),
                     encode(metrics.device_utilisation), encode(metrics.joules_per_token), encode(metrics.mfu),
                     encode(metrics.gradient_error), c.reproduce});
  }
  return text;
}

std::string csv_text(const Comparison& comparison) {
  std::string text = line_of({"id",
                              "run",
                              "report",
                              "started",
                              "result",
                              "workload",
                              "oversubscribed",
                              "tokens_per_second",
                              "peak_memory_bytes",
                              "device_utilisation",
                              "joules_per_token",
                              "speed_ratio",
                              "speed_margin",
                              "speed_trend",
                              "memory_ratio",
                              "memory_margin",
                              "memory_trend",
                              "energy_ratio",
                              "energy_margin",
                              "energy_trend",
                              "findings",
                              "regressed",
                              "configuration"});
  for (const ComparedCase& c : comparison.cases) {
    for (size_t index = 0; index < c.runs.size(); ++index) {
      const bool is_last = index + 1 == c.runs.size();
      if (!c.runs[index] && !is_last) continue;
      const ComparedRun& run = comparison.runs[index];
      Json values = {c.id, run.label, run.source, run.started};
      const auto add = [&](const Json& all, bool known) {
        for (const Json& value : all) values.push_back(known ? value : Json());
      };
      Json figures = encode(c.runs[index].value_or(Figures{}));
      const Json configuration = figures["id"];
      figures.erase("id");
      figures.erase("counts_samples");
      add(figures, c.runs[index].has_value());
      for (const auto& change : {c.speed, c.memory, c.energy}) {
        const Change known = change.value_or(Change{});
        add(Json::array({known.ratio, known.margin, known.trend}), is_last && change);
      }
      Strings codes;
      for (const Finding& finding : c.findings) codes.push_back(finding.code.text());
      add(Json::array({join(codes, " "), c.regressed()}), is_last);
      values.push_back(configuration);
      text += line_of(values);
    }
  }
  return text;
}

}  // namespace isograd
