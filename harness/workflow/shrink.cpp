#include <iostream>

#include "harness/search/shrinker.hpp"
#include "harness/support/error.hpp"
#include "harness/workflow/conformance.hpp"
#include "harness/workflow/reproducer.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"
#include "reports/formats/writers.hpp"

namespace isograd {
namespace {

constexpr const char* script_file = "reproduce.py";
constexpr const char* bug_file = "bug.md";

/// A finding that the suite did not expect comes first, then a known one, and then a warning.
CaseResult choose_case(const ShrinkArguments& arguments) {
  std::vector<Report> runs = read_runs({arguments.report});
  if (runs.size() != 1) refuse("{} holds {} runs; give one's folder", quote(arguments.report), runs.size());
  std::vector<CaseResult>& cases = runs.front().cases;
  const auto is_left_out = [&](const CaseResult& result) {
    return result.id != arguments.only && !glob_matches(arguments.only, result.id);
  };
  if (std::erase_if(cases, is_left_out) > 0 && cases.empty())
    refuse("--filter {} names no case of {}; it is a glob over whole ids", quote(arguments.only),
           quote(arguments.report));
  std::erase_if(cases, [](const CaseResult& result) {
    const Finding* first = first_finding(result.verdict);
    return first == nullptr || first->code.severity() == Severity::Unsupported || first->code == Code::Interrupted;
  });
  if (cases.empty()) refuse("no case of {} has failed, so there is nothing to shrink", quote(arguments.report));
  const auto is_foreign = [](const CaseResult& result) {
    return result.triage || !contains(engine_names(), result.engine);
  };
  const std::string first_id = cases.front().id;
  if (std::erase_if(cases, is_foreign) > 0 && cases.empty()) {
    refuse(
        "{} is no case of an engine, so isograd does not know its ingredients. Give `isograd run` the job's model "
        "and layout, and shrink that if it fails too",
        quote(first_id));
  }
  const CaseResult& chosen = *std::ranges::min_element(cases, {}, [](const CaseResult& result) {
    return std::pair(result.as_expected, result.verdict.cause() == nullptr);
  });
  if (cases.size() > 1) std::cerr << cases.size() << " cases have findings; --filter chooses another than this one\n";
  return chosen;
}

class Shrinking {
 public:
  Shrinking(Driver& driver, const Case& c, const CaseResult& reported, int repeats)
      : driver_(driver),
        reported_(reported),
        shrinker_(c, first_finding(reported.verdict)->code, repeats,
                  {[this](const std::vector<Case>& cases) { return run_trials(cases); },
                   [this](const CaseResult& result) { keep(result); },
                   [](const std::string& text) { std::cerr << printable(text) << '\n'; }}) {}

  void run() {
    if (!shrinker_.run()) return give_up();
    ShrinkResult found = shrinker_.progress();
    publish(found);
    const Case& smallest = shrinker_.smallest();
    if (smallest.engine->reproducer_module.empty()) return;
    std::cerr << "writing a script, and running it\n";
    write_reproducer(driver_, smallest, shrinker_.controls(), found);
    if (found.script) write_atomically(driver_.out() / script_file, *found.script);
    publish(found);
  }

 private:
  std::vector<CaseResult> run_trials(const std::vector<Case>& cases) {
    for (const auto& [id, real_id] : std::exchange(trials_, {})) fs::remove_all(driver_.folder_for(id));
    Suite suite{"trials", {}, {}, cases};
    // An id says nothing of steps, so trials would share their folders.
    for (size_t i = 0; i < cases.size(); ++i) trials_[suite.cases[i].id = fmt::format("trial-{}", i)] = cases[i].id;
    std::vector<CaseResult> results(cases.size());
    run_conformance(
        driver_, PlacedSuite(suite, driver_.request, driver_.machine),
        {.on_result = [&](size_t index, const CaseResult& result) { results[index] = result; }, .publishes = false});
    if (const std::optional<std::string>& why = driver_.report().stopped()) fail("{}", *why);
    return results;
  }

  void keep(const CaseResult& trial) {
    if (!best_.id.empty()) fs::remove_all(driver_.out() / case_folder(best_.id));
    best_ = trial;
    best_.id = trials_.at(trial.id);
    const fs::path folder = driver_.folder_for(best_.id);
    if (fs::exists(driver_.folder_for(trial.id))) fs::rename(driver_.folder_for(trial.id), folder);
    publish(shrinker_.progress());
  }

  /// Whatever ends the command then finds a report that is true.
  void publish(const ShrinkResult& found) {
    CaseResult result = best_;
    result.shrink = found;
    if (!found.is_minimal)
      result.verdict.findings.push_back(
          {Code::Interrupted, "the search has not ended, so a smaller case may fail too."});
    best_.folder = driver_.publish(0, std::move(result)).folder;
  }

  void give_up() {
    CaseResult result = shrinker_.instead();
    result.id = trials_.at(result.id);
    const ShrinkResult& found = result.shrink.emplace(shrinker_.progress());
    const Finding* other = first_finding(result.verdict);
    Verdict verdict = result.verdict;
    verdict.overrule(finding_of(
        {Code::NotReproduced}, "in {}, the case never gave {}{}. It had run on {} over {}, and now on {} over {}.",
        count_of(found.runs, "run"), found.finding, other != nullptr ? ", but " + other->code.text() : "",
        reported_.device, reported_.backend, result.device, result.backend));
    result.conclude(std::move(verdict));
    driver_.publish(0, std::move(result));
  }

  Driver& driver_;
  const CaseResult& reported_;
  Shrinker shrinker_;
  std::map<std::string, std::string> trials_;  ///< The latest ones' real ids.
  CaseResult best_;
};

}  // namespace

ExitStatus shrink_command(const ShrinkArguments& arguments, Request request) {
  const CaseResult reported = choose_case(arguments);
  Json keys = reported.config;
  if (arguments.timeout > 0) keys["timeout"] = arguments.timeout;
  const Suite suite{"shrink", {}, {}, {resolve_case(keys)}};
  if (request.devices.device == "auto" && request.devices.backend == "auto" && reported.device == "cpu")
    request.devices.device = "cpu";
  require_free(request.output, {script_file, bug_file});
  const PlacedSuite placed(suite, request);
  Driver driver(placed.machine, request, suite, 1, placed.backends());
  for (const char* file : {script_file, bug_file}) fs::remove(driver.out() / file);
  std::cerr << "shrinking " << printable(reported.id) << ": " << first_finding(reported.verdict)->code.text() << '\n';
  driver.run([&] { Shrinking(driver, suite.cases.front(), reported, arguments.repeats).run(); });

  const Report saved = read_report(driver.report().path());
  if (!saved.cases.empty() && saved.cases.front().verdict.is_caused_by(Code::NotReproduced)) {
    std::cerr << findings_text(saved.results(), driver.out());
  } else if (!saved.cases.empty()) {
    const std::string text = bug_report_text(saved, saved.cases.front());
    std::cerr << '\n';
    std::cout << text << std::flush;
    write_atomically(driver.out() / bug_file, text);
  }
  const ExitStatus status = driver.close(std::cerr);
  for (const auto& [label, file] : {std::pair("Ticket: ", bug_file), std::pair("Script: ", script_file)}) {
    if (fs::exists(driver.out() / file)) std::cerr << label << printable((driver.out() / file).string()) << '\n';
  }
  return status;
}

}  // namespace isograd
