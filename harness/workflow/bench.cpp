#include <iostream>

#include "harness/support/error.hpp"
#include "harness/workflow/conformance.hpp"
#include "harness/workflow/progress.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

/// `run`, with a report of its own in gate/. A case that does not pass has its result in the bench's report at once.
void run_gate(Driver& bench, const PlacedSuite& placed, Timing& timing) {
  Request request = placed.request;
  request.output = {bench.out() / "gate", /*overwrite=*/true, request.output.invoked_as};
  Driver gate(placed.machine, request, placed.suite, placed.suite.cases.size(), placed.backends());
  Progress progress("gate");
  const auto on_result = [&](size_t index, const CaseResult& result) {
    timing.add(index, result);
    progress.finish(result);
  };
  gate.run([&] {
    run_conformance(gate, placed,
                    {[&](const Case& c, const std::string& activity) { progress.update(c, activity); }, on_result});
  });
  if (const std::optional<std::string> why = gate.report().summary().stopped) fail("{}", *why);
}

}  // namespace

ExitStatus bench_command(const Suite& suite, const Request& request, const BenchOptions& options) {
  const auto is_command = [](const Case& c) { return c.script.has_value(); };
  if ((!options.power_limits.empty() && std::ranges::any_of(suite.cases, is_command)) ||
      ((options.limit || options.timeline || options.collectives) && std::ranges::all_of(suite.cases, is_command)))
    refuse("--limit, --timeline, --collectives and --power-limits are for isograd's engines, and not for a command");
  const PlacedSuite placed(suite, request);
  supervise_signals();
  std::optional<PowerLimits> limits;
  if (!options.power_limits.empty())
    limits.emplace(placed.machine, placed.machine.gpus_of(placed.placements.front(), placed.widest()),
                   options.power_limits);
  Driver driver(placed.machine, request, suite, suite.cases.size(), placed.backends());
  placed.announce();

  driver.run([&] {
    Timing timing(driver, placed, options, limits ? &*limits : nullptr);
    run_gate(driver, placed, timing);
    timing.run();
  });
  limits.reset();

  const Results results = driver.report().cases();
  if (!suite.description.empty()) std::cout << '\n' << wrap(suite.description);
  if (!results.empty()) std::cout << '\n' << bench_text(results, driver.out()) << findings_text(results, driver.out());
  return driver.close();
}

}  // namespace isograd
