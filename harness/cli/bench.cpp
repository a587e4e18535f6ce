#include <iostream>

#include "harness/cli/output.hpp"
#include "harness/launch/runner.hpp"
#include "harness/support/error.hpp"
#include "harness/support/table.hpp"
#include "reports/terminal.hpp"

namespace isograd {
namespace {

/// "auto" is five limits from the highest that the GPUs allow down to the lowest.
std::vector<double> limits_to_try(const std::string& text, const PowerLimits& limits) {
  std::vector<double> watts;
  for (int i = 0; i < 5 && text == "auto"; ++i)
    watts.push_back(limits.most_watts() - (limits.most_watts() - limits.least_watts()) * i / 4);
  for (const std::string& word : text == "auto" ? std::vector<std::string>{} : split(text, ',')) {
    const auto limit = static_cast<double>(parse_integer(trim(word)).value_or(0));
    if (limit < limits.least_watts() || limit > limits.most_watts() || limit <= 0) {
      refuse("--power-limits lists ", quote(word), ", but these GPUs take whole watts from ", limits.least_watts(),
             " to ", limits.most_watts(), "; give such a list, or auto");
    }
    watts.push_back(limit);
  }
  return watts;
}

Bencher::Entry entry_of(const Case& c, const Placement& placement, const CaseResult& judged,
                        const std::string& reproduce) {
  Bencher::Entry entry{c, placement, describe_case(c)};
  CaseResult& result = entry.result;
  result.reproduce = reproduce;
  result.device = judged.device;
  result.backend = judged.backend;
  result.transports = judged.transports;
  result.oversubscribed = judged.oversubscribed;
  result.seconds = judged.seconds;
  if (judged.folder) result.folder = "gate/" + *judged.folder;
  Verdict verdict = judged.verdict;
  entry.step_estimate = verdict.metrics.step_seconds.value_or(StepSeconds{}).median;
  // The traced steps' traffic, for an engine that does not count it in timed ones.
  for (const RankResult& rank : verdict.ranks) {
    if (rank.bytes_sent) entry.traced.emplace_back().traffic = {{}, rank.groups, *rank.bytes_sent};
  }
  // The gate's few timed steps are no benchmark.
  verdict.metrics = {.gradient_error = verdict.metrics.gradient_error};
  verdict.metrics.explain_gaps("the case did not come through its gate and its timed rounds");
  result.conclude(std::move(verdict));
  return entry;
}

}  // namespace

ExitStatus bench_command(const Suite& suite, const RunArguments& arguments, const BenchArguments& bench) {
  require_free(arguments.output);
  const Programs programs = Programs::locate(arguments.python);
  const Machine machine = probe_for(suite, programs, arguments);
  const std::vector<Placement> placements = place_all(suite, machine, arguments.devices);
  supervise_signals();
  BenchOptions options = bench.options;
  std::optional<PowerLimits> limits;
  if (!bench.power_limits.empty()) {
    if (machine.hosts.size() > 1 || machine.hosts.front().name != machine.local.name)
      refuse("--power-limits sets the limits of this host only, but the ranks are on others; run it on one host");
    const std::vector<std::string> gpus = machine.gpus_of(placements.front(), widest_case(suite));
    if (gpus.empty()) refuse("--power-limits needs ranks on GPUs, and these are on the CPU");
    options.power_limits = limits_to_try(bench.power_limits, limits.emplace(programs, gpus));
  }

  const RunFolder claimed(arguments.output);
  const fs::path& out = claimed.path();
  announce(suite, machine, placements, arguments.devices);
  ReportFile report(out / "report.json", report_head(suite, machine, backends_of(placements)),
                    static_cast<int>(suite.cases.size()));
  report.save();
  RunOptions gating{make_folder(out / "gate"), arguments.devices, arguments.keep_traces,
                    shell_command(arguments.output.invoked_as), arguments.python};
  gating.on_progress = progress_log();
  gating.on_finish = [](const CaseResult& result) {
    std::cerr << "gate: " << printable(result.id) << ": " << outcome_text(result) << '\n';
  };
  try {
    Runner runner(suite, placements, programs, machine, gating);
    const ReportFile& judged = runner.run();
    if (const std::optional<std::string> why = judged.summary().stopped) fail(*why);
    std::vector<Bencher::Entry> entries;
    const Results verdicts = judged.cases();
    for (size_t i = 0; i < suite.cases.size(); ++i)
      entries.push_back(entry_of(suite.cases[i], placements[i], *verdicts.at(i),
                                 reproduce_line("bench", suite.cases[i], gating) + bench.given));
    Bencher(programs, machine, options, out, limits ? &*limits : nullptr,
            {[](const std::string& stage) { std::cerr << stage << '\n'; },
             [&](size_t index, const CaseResult& result) { report.add(index, result); }})
        .run(std::move(entries));
  } catch (const std::runtime_error& error) {
    report.stop(error);
  }
  limits.reset();
  report.save();
  const Results results = report.cases();
  if (!suite.description.empty()) std::cout << '\n' << wrap(suite.description);
  if (!results.empty()) std::cout << '\n' << bench_text(results, out) << findings_text(results, out);
  return close_with_summary(report);
}

}  // namespace isograd
