#include "harness/workflow/conformance.hpp"

#include "harness/cluster/allocation.hpp"
#include "harness/judge/budget.hpp"
#include "harness/judge/inquiry.hpp"
#include "harness/spec/fault_catalog.hpp"
#include "harness/workflow/engine_job.hpp"
#include "harness/workflow/verification.hpp"

namespace isograd {
namespace {

using Batch = std::vector<size_t>;

/// Its ranks and the judge may each need most of the machine, so they take turns.
bool is_large(const Case& c) { return trace_bytes(c) > 1'000'000'000; }

class Conformance {
 public:
  Conformance(Driver& driver, const PlacedSuite& placed, const ConformanceListener& listener)
      : driver_(driver), placed_(placed), listener_(listener) {
    for (const Case& c : placed.suite.cases) entries_.push_back({c});
  }

  void run() {
    try {
      while (std::ranges::count(entries_, Stage::Waiting, &Entry::stage) > 0) run_waiting();
    } catch (const std::system_error& error) {
      if (!is_disk_full(error)) throw;
      // The traces that are whole can still be judged, in the room that the others leave.
      driver_.report().stop(error);
      for (const Entry& entry : entries_) {
        if (entry.stage == Stage::Running) fs::remove_all(driver_.folder_for(entry.c.id));
      }
      driver_.await_verdicts();
    }
  }

 private:
  enum class Stage { Waiting, Running, Traced };

  struct Entry {
    Case c;  ///< As it is run: a second run writes more gradients whole.
    Stage stage = Stage::Waiting;
    int reruns = 0;
    double seconds = 0;
    Strings transports = {};
  };

  std::optional<std::string> obstacle(const Case& c, const Placement& placement) const {
    if (std::optional<std::string> lack = placed_.machine.obstacle(c, placement)) return lack;
    const Host& host = placed_.machine.local;
    const ProbedGpu gpu = placement.device == "cpu" ? ProbedGpu{} : host.libraries.gpus.front();
    return judge_obstacle(c, {host.memory_bytes, gpu.memory_bytes}, gpu.name, driver_.scratch());
  }

  /// A case that cannot run here gets its result instead.
  bool admit(size_t index) {
    stop_if_interrupted();
    const EngineSpec& engine = *entries_[index].c.engine;
    if (const std::optional<std::string> problem =
            engine.needs_python() ? placed_.machine.python_problem(engine.packages) : std::nullopt) {
      conclude(index,
               Verdict::without_evidence(finding_of({Code::NoPython}, "the {} engine needs Python with {}, but {}.",
                                                    engine.name, engine.packages.front().name, *problem)));
      return false;
    }
    const std::optional<std::string> lack = obstacle(entries_[index].c, placed_.placements[index]);
    if (lack) conclude(index, Verdict::without_evidence({Code::Unsupported, *lack + "."}));
    return !lack;
  }

  void run_waiting() {
    std::map<LaunchKind, Batch> batches;
    Batch large;
    for (size_t index = 0; index < entries_.size(); ++index) {
      const Case& c = entries_[index].c;
      if (entries_[index].stage != Stage::Waiting || c.script || !admit(index)) continue;
      (is_large(c) ? large : batches[launch_kind(c)]).push_back(index);
    }
    for (const auto& [key, batch] : batches) launch(batch);
    for (const size_t index : large) {
      driver_.await_verdicts();
      // The traces of cases that failed may have taken its disk since.
      if (admit(index)) launch({index});
    }
    driver_.await_verdicts();
    for (size_t index = 0; index < entries_.size(); ++index) {
      if (const Entry& entry = entries_[index]; entry.stage == Stage::Waiting && entry.c.script)
        verify(index, *entry.c.script);
    }
  }

  void verify(size_t index, const Script& script) {
    Entry& entry = entries_[index];
    if (const std::optional<std::string> problem = placed_.machine.programs.python.lacks(script.needs))
      return conclude(index, Verdict::without_evidence(finding_of({Code::NoPython}, "{}.", *problem)));
    entry.stage = Stage::Running;
    CaseResult result = placed_.describe(index, "run");
    verify_script(driver_, script, result, [&](const std::string& stage) { listener_.on_progress(entry.c, stage); });
    entry.stage = Stage::Traced;
    hand_over(index, std::move(result));
  }

  void launch(const Batch& batch) {
    std::vector<EngineCase> cases;
    for (const size_t index : batch) {
      entries_[index].stage = Stage::Running;
      cases.push_back({entries_[index].c, driver_.folder_for(entries_[index].c.id)});
    }
    JudgeClient& judge = driver_.judge(has_coarse_matmul(cases.front().c));
    const auto on_end = [&](size_t item, const EngineOutcome& outcome) {
      const size_t index = batch[item];
      Entry& entry = entries_[index];
      entry.stage = Stage::Traced;
      entry.seconds += outcome.ending.seconds;
      entry.transports = outcome.transports;
      if (outcome.trouble) return conclude(index, Verdict::without_evidence(*outcome.trouble));
      judge.submit({cases[item].trace,
                    [this, &entry](const std::string& text) { listener_.on_progress(entry.c, "judging " + text); },
                    [this, index](Verdict verdict, double seconds) { take(index, std::move(verdict), seconds); }});
    };
    const auto on_progress = [&](size_t item, const std::string& text) { listener_.on_progress(cases[item].c, text); };
    run_on_engine(driver_, placed_.placements[batch.front()], cases, {on_end, on_progress});
  }

  void take(size_t index, Verdict verdict, double seconds) {
    Entry& entry = entries_[index];
    entry.seconds += seconds;
    const std::optional<Case> again = judge::second_run(entry.c, verdict, entry.reruns == 0);
    if (!again || interruption() || driver_.report().stopped() || obstacle(*again, placed_.placements[index]))
      return conclude(index, std::move(verdict));
    listener_.on_progress(entry.c, fmt::format("running again, since the sketches of {} cannot decide",
                                               some_of(verdict.find(Code::SketchUndecided)->tensors)));
    fs::remove_all(driver_.folder_for(entry.c.id));
    entry = {*again, Stage::Waiting, entry.reruns + 1, entry.seconds};
  }

  void conclude(size_t index, Verdict verdict) {
    Entry& entry = entries_[index];
    entry.stage = Stage::Traced;
    for (Check& check : verdict.checks) {
      if (check.name == "gradients" && entry.reruns > 0)
        check.note += fmt::format("{}a further run wrote those whole that sketches left in doubt",
                                  check.note.empty() ? "" : "; ");
    }
    CaseResult result = placed_.describe(index, "run");
    result.seconds = entry.seconds;
    result.conclude(std::move(verdict));
    review_launch(placed_.machine, widest_, entry.transports, result);
    hand_over(index, std::move(result));
  }

  void hand_over(size_t index, CaseResult result) {
    if (!listener_.publishes) return listener_.on_result(index, result);
    listener_.on_result(index, driver_.publish(index, std::move(result)));
  }

  Driver& driver_;
  const PlacedSuite& placed_;
  const ConformanceListener& listener_;
  int widest_ = placed_.widest();
  std::vector<Entry> entries_;
};

}  // namespace

void run_conformance(Driver& driver, const PlacedSuite& placed, const ConformanceListener& listener) {
  Conformance(driver, placed, listener).run();
}

}  // namespace isograd
