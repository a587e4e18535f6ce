#include <iostream>

#include "harness/support/error.hpp"
#include "harness/support/hash.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

CaseResult describe_header(const fs::path& trace, const Json& header) {
  if (header.value("format", "") != "isograd-trace" ||
      (header.value("version", 0) != 1 && header.value("version", 0) != 2))
    refuse(R"(it must have "format": "isograd-trace", and a "version" of 1 or 2)");
  CaseResult result;
  if (header.contains("script") && !header["script"].is_null()) {
    result.config = header["script"];
    result.engine = script_engine;
    result.model = result.layout = "unknown";
    result.precision = result.config.at("precision").get<std::string>();
    result.world_size = result.config.at("world_size").get<int>();
    result.workload = hash_name(hash_text(trace.string()));
  } else {
    result = describe_case(resolve_traced_case(trace, header.at("case")));
    result.engine = header["case"].value("engine", external_engine);
    result.config["engine"] = result.engine;
  }
  result.device = header.value("device", "cpu");
  result.backend = "unknown";
  result.oversubscribed = header.value("shares_devices", false) || header.value("shares_cores", false);
  return result;
}

CaseResult describe_trace(const std::string& given, const OutputArguments& output) {
  const fs::path trace = fs::absolute(given).lexically_normal();
  std::error_code error;
  if (!fs::is_regular_file(trace / "trace.json", error))
    refuse("{} has no trace.json; give the folder of a trace, which docs/trace.md describes", quote(given));
  try {
    CaseResult result = describe_header(trace, parse_json(read_file(trace / "trace.json")));
    result.id = given;
    result.folder = trace;
    result.reproduce = command_line(output, {"check", trace});
    return result;
  } catch (const std::exception& problem) {
    refuse("trace.json in {}: {}", quote(given), printable(problem.what()));
  }
}

}  // namespace

ExitStatus check_command(const Strings& traces, const Request& request) {
  std::vector<CaseResult> results;
  for (const std::string& trace : traces) {
    if (std::ranges::count(results, trace, &CaseResult::id) == 0)
      results.push_back(describe_trace(trace, request.output));
  }
  require_free(request.output);
  const Machine machine = Machine::probe(Programs::locate());
  Driver driver(machine, request, {"check", {}, {}, {}}, results.size(), "unknown");

  driver.run([&] {
    for (size_t index = 0; index < results.size(); ++index) {
      auto [verdict, seconds] = driver.judge_now(results[index].folder.value_or(""));
      results[index].seconds = seconds;
      results[index].conclude(std::move(verdict));
      driver.publish(index, results[index]);
    }
  });

  const Results judged = driver.report().cases();
  if (!judged.empty())
    std::cout << (judged.size() == 1 ? checks_table(*judged.front()) : results_table(judged))
              << findings_text(judged, driver.out());
  return driver.close();
}

}  // namespace isograd
