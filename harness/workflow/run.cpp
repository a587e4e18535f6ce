#include <iostream>

#include "harness/workflow/conformance.hpp"
#include "harness/workflow/progress.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {

ExitStatus run_command(const Suite& suite, const Request& request) {
  const PlacedSuite placed(suite, request);
  Driver driver(placed.machine, request, suite, suite.cases.size(), placed.backends());
  placed.announce();

  Progress progress(suite.cases.size());
  driver.run([&] {
    run_conformance(driver, placed,
                    {[&](const Case& c, const std::string& activity) { progress.update(c, activity); },
                     [&](size_t, const CaseResult& result) { progress.finish(result); }});
  });
  progress.clear();

  const Results results = driver.report().cases();
  if (!suite.description.empty()) std::cout << '\n' << wrap(suite.description);
  if (!results.empty()) std::cout << '\n' << results_table(results) << findings_text(results, driver.out());
  for (const std::string& view : suite.show) std::cout << '\n' << view_text(view, results);
  return driver.close();
}

}  // namespace isograd
