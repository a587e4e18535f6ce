#include <iostream>
#include <ranges>

#include "harness/bench/calibration.hpp"
#include "harness/search/framework_flags.hpp"
#include "harness/search/layouts.hpp"
#include "harness/support/error.hpp"
#include "harness/support/statistics.hpp"
#include "harness/support/system.hpp"
#include "harness/workflow/conformance.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

Case with_layout(const Case& base, const std::string& layout) {
  Json keys = base.config;
  keys["layout"] = layout;
  return resolve_case(keys);
}

/// What a rank's tensors may take of its device.
int64_t room_of_a_rank(const Machine& machine, const Case& c, const Placement& placement) {
  const std::vector<int> counts = machine.spread(c.world_size());
  double room = INFINITY;
  for (size_t index = 0; index < counts.size() && counts[index] > 0; ++index) {
    const Host& host = machine.hosts[index];
    if (placement.device == "cpu")
      room = std::min(room, static_cast<double>(host.memory_bytes) / counts[index] - c.engine->process_bytes);
    // The context, NCCL and the allocator's gaps take the rest.
    for (const ProbedGpu& gpu : placement.device == "cpu" ? std::vector<ProbedGpu>{} : host.libraries.gpus) {
      const double sharers = std::ceil(counts[index] / static_cast<double>(host.libraries.gpus.size()));
      room = std::min(room, 0.85 * static_cast<double>(gpu.memory_bytes) / sharers);
    }
  }
  return static_cast<int64_t>(std::max(room, 0.0));
}

LinkTimes nominal_links(int ranks_on_a_host, double bytes_per_second) {
  LinkTimes times{2, ranks_on_a_host};
  for (const char* operation : {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"})
    times.seconds[operation] = {{1, 2e-5}, {1 << 24, (1 << 24) * bus_factor(operation, 2) / bytes_per_second}};
  return times;
}

/// Before anything is measured. It only orders --list, and chooses the layout that is timed first.
Calibration nominal_calibration(const Machine& machine, const Placement& placement, int world) {
  const bool on_gpus = placement.device != "cpu";
  Calibration calibration{on_gpus, on_gpus ? 4e14 : 5e10, machine.spread(world).front()};
  calibration.within_hosts = nominal_links(2, on_gpus ? 2e11 : 5e9);
  calibration.across_hosts = nominal_links(1, on_gpus ? 2.5e10 : 1e9);
  const Host& host = machine.hosts.front();
  const auto devices = static_cast<double>(on_gpus ? std::ssize(host.libraries.gpus) : host.cores());
  if (on_gpus ? placement.shares_devices : placement.shares_cores) {
    // Containers on one machine have the same cores.
    const bool is_one_machine = !on_gpus && machine.hosts.back().core_sets == host.core_sets;
    calibration.ranks_per_core = (is_one_machine ? world : calibration.ranks_per_host) / devices;
  }
  return calibration;
}

void require_some(const LayoutList& list, const LayoutQuery& query) {
  if (!list.fitting.empty()) return;
  if (list.least_memory_bytes == INT64_MAX) {
    refuse("no layout of {} {}divides this model and its batch of {}; `isograd plan` says why one does not",
           count_of(query.world, "rank"),
           query.fixed.empty() ? "" : fmt::format("with {} ", quote(join(query.fixed, ","))),
           count_of(query.workload.batch, "row"));
  }
  refuse("no layout of {} fits {} a rank: the least that was found needs about {}. Use more ranks, or a smaller batch",
         count_of(query.world, "rank"), format_bytes(static_cast<double>(query.memory_bytes)),
         format_bytes(static_cast<double>(list.least_memory_bytes)));
}

class Tuning {
 public:
  Tuning(Driver& driver, const TuneArguments& arguments, const Case& base, const LayoutQuery& query,
         const Placement& placement)
      : driver_(driver),
        arguments_(arguments),
        base_(base),
        query_(query),
        calibration_(nominal_calibration(driver.machine, placement, query.world)),
        rounds_(driver, first_seconds_ * most_rounds) {}

  void run() {
    try {
      measure_links();
      measure_products();
      fill_field(most_timed);
      race();
      judge();
    } catch (const FindingError& error) {
      publish_unjudged(error.finding());
    }
  }

 private:
  static constexpr size_t most_timed = 8;

  struct Runner {
    TimedCase timed;
    PredictedStep predicted;
    Metrics metrics = {};
    std::string dropped = {};
    int last_round = 0;
    double score = 0;  ///< Less is better. It compares with those of runners that have had the same rounds.
  };

  double seconds_left() const { return arguments_.budget - (seconds_now() - started_); }

  bool lacks_energy(const Runner* runner) const {
    return arguments_.goal == "energy" && !runner->metrics.energy_joules;
  }

  TimedCase entry_of(const Case& c, double estimate) const {
    const Suite suite{"tune", {}, {}, {c}};
    const PlacedSuite placed(suite, driver_.request, driver_.machine);
    TimedCase entry{c, placed.placements.front(), placed.describe(0, "bench"), {}, estimate};
    entry.result.verdict.status = Status::Pass;
    return entry;
  }

  /// With isograd's own engine, which needs no model for it.
  void measure_links() {
    if (query_.world == 1) return;
    std::cerr << "measuring the links\n";
    const int together = query_.world % calibration_.ranks_per_host == 0 ? calibration_.ranks_per_host : 1;
    const std::string layout = fmt::format("hsdp={}x{}", query_.world / together, together);
    TimedCase probe = entry_of(resolve_case({{"layout", layout}, {"timeout", base_.timeout}}), 0);
    rounds_.perform({&probe}, Mode::Links, [&](TimedCase&, const Case&, const fs::path&, const CaseEnding& ending) {
      links_ = decode<std::vector<CollectiveResult>>(ending.result);
    });
    if (!probe.is_sound()) throw FindingError(*probe.result.verdict.cause());
    for (CollectiveResult& row : links_) {
      row.axis = row.axis == spec_of(Axis::Shard).name ? within_hosts_axis : across_hosts_axis;
      if (row.wrong_ranks.empty()) continue;
      throw FindingError(finding_of({Code::CollectiveCorrupt, {}, row.wrong_ranks},
                                    "{} of {} bytes gave a wrong result on {}; `isograd triage` looks for the cause.",
                                    row.operation, row.bytes, numbered("rank", row.wrong_ranks)));
    }
    bench_of(probe.result).collectives = links_;
    calibration_.within_hosts = calibration_.across_hosts = {};
    add_links(probe.result, calibration_);
  }

  void measure_products() {
    list(/*is_wary=*/false);
    std::cerr << count_of(std::ssize(listed_), "layout") << (listed_.size() == 1 ? " fits" : " fit")
              << "; measuring the products\n";
    fill_field(1);
    if (field_.empty()) return;
    gauge_ = field_.front();
    CaseResult measured = gauge_->timed.result;
    measured.verdict = figures_of(gauge_->timed, gauge_->timed.rounds, {});
    calibration_.flops = fit_flops(gauge_->timed.c, measured, calibration_);
    if (lacks_energy(gauge_)) {
      throw FindingError(finding_of({Code::Unsupported}, "--goal energy needs the devices' energy, but {}.",
                                    gauge_->metrics.unmeasured.at("energy_joules")));
    }
    for (Runner& runner : runners_)
      runner.predicted = predict_step(base_.workload, runner.timed.c.layout, calibration_);
    // It runs again beside the others, if it is still among the best.
    field_.clear();
    gauge_->last_round = 0;
    list(/*is_wary=*/false);
  }

  /// Memory is only estimated. Once a layout has taken more than the limit, those that leave as much room come in too,
  /// or with `is_wary` in place of the others.
  void list(bool is_wary) {
    double excess = 1;
    for (const Runner& runner : runners_) {
      const auto peak = runner.metrics.peak_memory_bytes.value_or(0);
      if (peak > query_.memory_bytes)
        excess = std::max(excess, static_cast<double>(peak) / static_cast<double>(runner.predicted.peak_memory_bytes));
    }
    std::vector<RankedLayout> all;
    if (excess > 1) {
      LayoutQuery tighter = query_;
      tighter.memory_bytes = static_cast<int64_t>(static_cast<double>(query_.memory_bytes) / excess);
      all = list_layouts(tighter, calibration_).fitting;
    }
    if (!is_wary || all.empty()) append(all, list_layouts(query_, calibration_).fitting);
    std::set<std::string> known;
    for (const Runner& runner : runners_) {
      if (runner.last_round > 0 || !runner.dropped.empty()) known.insert(runner.timed.c.layout.text());
    }
    for (const RankedLayout& one : all) listed_.insert(one.layout.text());
    std::erase_if(all, [&](const RankedLayout& one) { return !known.insert(one.layout.text()).second; });
    waiting_ = in_order_of_trial(std::move(all));
  }

  double seconds_of_a_visit(const TimedCase& entry) const {
    // Two steps warm up, and building the model takes about as long.
    return (rounds_.steps_of_a_round(entry) + 4) * entry.step_estimate;
  }

  /// Takes from those that wait, until the field would have that size or the rest are not worth the time.
  std::vector<Runner*> next_runners(size_t size) {
    constexpr double hopeless = 1.5;
    std::vector<Runner*> added;
    // Later rounds take about as long as this one twice, and the judge needs time too.
    double seconds = seconds_left() / 4;
    const Runner* best = field_.empty() ? nullptr : field_.front();
    while (field_.size() + added.size() < size && !waiting_.empty()) {
      const auto& [layout, predicted] = waiting_.front();
      Runner next{entry_of(with_layout(base_, layout.text()), predicted.seconds()), predicted};
      seconds -= seconds_of_a_visit(next.timed);
      const size_t count = field_.size() + added.size();
      if (best != nullptr && seconds < (count == 1 ? -seconds_left() / 2 : 0)) break;
      if (best != nullptr && count >= 3 && predicted.seconds() > hopeless * best->predicted.seconds()) break;
      const bool is_gauge = gauge_ != nullptr && gauge_->timed.c.id == next.timed.c.id;
      if (is_gauge) gauge_->timed.rounds.clear();
      added.push_back(is_gauge ? gauge_ : &runners_.emplace_back(std::move(next)));
      if (best == nullptr) best = added.back();
      waiting_.erase(waiting_.begin());
    }
    return added;
  }

  /// Times the next layouts until so many can win, or there are none worth the time.
  void fill_field(size_t size) {
    for (bool has_lost_some = true; has_lost_some && field_.size() < size && !waiting_.empty();) {
      std::vector<Runner*> added = next_runners(size);
      const size_t wanted = field_.size() + added.size();
      append(field_, added);
      time(added, 1);
      // Their steps were counted from a guess, and may have been too few for the counters.
      std::erase_if(added, [&](const Runner* runner) { return !runner->dropped.empty() || !lacks_energy(runner); });
      time(added, 1);
      // With no layout at all, an answer is worth more than the budget.
      has_lost_some =
          field_.size() < wanted && (seconds_left() > 0 || (field_.empty() && runners_.size() < 3 * most_timed));
      if (has_lost_some) list(/*is_wary=*/true);
    }
  }

  void time(const std::vector<Runner*>& runners, int round) {
    if (runners.empty()) return;
    if (gauge_ != nullptr) std::cerr << "round " << round << ": " << count_of(std::ssize(runners), "layout") << '\n';
    TimedCases entries;
    for (Runner* runner : runners) entries.push_back(&runner->timed);
    // Each layout's place in the launch changes, so that a drift favours none.
    if (round % 2 == 0) std::ranges::reverse(entries);
    std::exception_ptr stop;
    std::vector<size_t> before;
    for (const Runner* runner : runners) before.push_back(runner->timed.rounds.size());
    try {
      rounds_.time(entries);
    } catch (const std::runtime_error&) {
      stop = std::current_exception();
    }
    for (size_t i = 0; i < runners.size(); ++i) {
      if (!runners[i]->timed.is_sound() || runners[i]->timed.rounds.size() > before[i]) take(*runners[i], round);
    }
    std::erase_if(field_, [](const Runner* runner) { return !runner->dropped.empty() || runner->last_round == 0; });
    std::ranges::stable_sort(field_, {}, standing);
    publish_unjudged(
        {Code::Interrupted, "the tuning has not ended. This layout leads so far, and has not been judged."});
    if (stop) std::rethrow_exception(stop);
  }

  static std::pair<int, double> standing(const Runner* runner) { return {-runner->last_round, runner->score}; }

  void take(Runner& runner, int round) const {
    const TimedCase& timed = runner.timed;
    if (const Finding* cause = timed.result.verdict.cause()) {
      runner.dropped = fmt::format("{}: {}", cause->code.text(), cause->message);
      return;
    }
    runner.metrics = figures_of(timed, timed.rounds, {}).metrics;
    const double seconds = runner.metrics.step_seconds.value_or(StepSeconds{}).median;
    runner.score = arguments_.goal == "energy" ? runner.metrics.energy_joules.value_or(INFINITY) : seconds;
    runner.last_round = round;
    if (runner.metrics.peak_memory_bytes > query_.memory_bytes)
      runner.dropped = "its measured memory is over the limit";
    else if (gauge_ != nullptr && lacks_energy(&runner) && timed.rounds.size() > 1)
      runner.dropped = "its energy is not known, since " + runner.metrics.unmeasured.at("energy_joules");
  }

  /// Each round has half of the layouts, for twice as long.
  void race() {
    constexpr int last_round = 4;
    for (int round = 2; round <= last_round; ++round) {
      // The longer a lead has held, the less it need be.
      const double decisive = 1 + 0.3 / (round - 1);
      const double best = field_.empty() ? 0 : field_.front()->score;
      std::erase_if(field_, [&](const Runner* runner) { return runner->score > best * decisive; });
      field_.resize(std::min(field_.size(), std::max<size_t>(most_timed >> (round - 1), 2)));
      rounds_.set_seconds(first_seconds_ * most_rounds * std::min(1 << (round - 1), 4));
      double seconds = 0;
      for (const Runner* runner : field_) seconds += seconds_of_a_visit(runner->timed);
      if (field_.size() < 2 || seconds > seconds_left() / 2) return;
      time(std::vector(field_), round);
    }
  }

  std::vector<Runner*> by_standing() {
    std::vector<Runner*> all;
    for (Runner& runner : runners_) {
      if (runner.metrics.step_seconds || !runner.dropped.empty()) all.push_back(&runner);
    }
    std::ranges::stable_sort(all, {},
                             [](const Runner* one) { return std::pair(!one->dropped.empty(), standing(one)); });
    return all;
  }

  /// A layout that does not pass stays in the report, after the one that does.
  void judge() {
    constexpr size_t most_judged = 3;
    std::vector<CaseResult> results;
    for (Runner* runner : by_standing()) {
      if (!runner->dropped.empty() || results.size() == most_judged) break;
      std::cerr << "judging " << runner->timed.c.layout.text() << '\n';
      const Suite suite{"tune", {}, {}, {runner->timed.c}};
      CaseResult result;
      run_conformance(driver_, PlacedSuite(suite, driver_.request, driver_.machine),
                      {.on_result = [&](size_t, const CaseResult& judged) { result = judged; }, .publishes = false});
      if (const std::optional<std::string>& why = driver_.report().stopped()) fail("{}", *why);
      const Finding* cause = result.verdict.cause();
      if (cause != nullptr) runner->dropped = fmt::format("the judge finds {}", cause->code.text());
      add_figures(*runner, result);
      results.insert(cause == nullptr ? results.begin() : results.end(), result);
      if (cause == nullptr) break;
    }
    if (results.empty()) {
      const std::string why = runners_.empty() ? "" : runners_.back().dropped;
      throw FindingError(finding_of({Code::Unsupported},
                                    "none of the {} that were tried can be used. Of the last, {}{}",
                                    count_of(std::ssize(runners_), "layout"), why, why.ends_with('.') ? "" : "."));
    }
    // A layout that crashed or hung is a finding too.
    for (const Runner& runner : runners_) {
      if (runner.timed.result.verdict.status != Status::Unsupported && !runner.timed.is_sound()) {
        results.push_back(runner.timed.result);
        results.back().verdict.metrics.explain_gaps("the case did not run to its end");
      }
    }
    add_tuning(results.front());
    driver_.report().expect(results.size());
    for (size_t index = 0; index < results.size(); ++index) driver_.publish(index, results[index]);
  }

  void add_figures(const Runner& runner, CaseResult& result) const {
    result.verdict = figures_of(runner.timed, runner.timed.rounds, result.verdict);
    BenchResult& bench = bench_of(result);
    bench.rounds = static_cast<int>(runner.timed.rounds.size());
    bench.flops_per_token = Architecture(base_.workload.model).flops_per_token(base_.workload.seq_len);
    bench.collectives = links_;
  }

  /// Whatever ends the command then finds a report that is true.
  void publish_unjudged(const Finding& why) {
    CaseResult result = field_.empty() ? entry_of(base_, 0).result : field_.front()->timed.result;
    result.conclude(Verdict::without_evidence(why));
    if (!field_.empty()) add_figures(*field_.front(), result);
    add_tuning(result);
    driver_.publish(0, std::move(result));
  }

  void add_tuning(CaseResult& result) {
    TuneResult& tune = result.tune.emplace(TuneResult{arguments_.goal, static_cast<int>(listed_.size())});
    if (arguments_.memory_bytes > 0) tune.memory_limit_bytes = arguments_.memory_bytes;
    std::vector<double> errors;
    for (const Runner* runner : by_standing()) {
      const Metrics& metrics = runner->metrics;
      const double predicted = runner->predicted.seconds();
      const std::optional<double> seconds =
          metrics.step_seconds ? std::optional(metrics.step_seconds->median) : std::nullopt;
      tune.layouts.push_back({runner->timed.c.layout.text(), predicted, runner->predicted.peak_memory_bytes,
                              static_cast<int>(runner->timed.rounds.size()), seconds, metrics.peak_memory_bytes,
                              metrics.energy_joules, runner->dropped});
      if (seconds && gauge_ != nullptr && runner != gauge_) errors.push_back(std::abs(predicted / *seconds - 1));
    }
    if (!errors.empty()) tune.prediction_error = median(errors);
    add_frugal_layouts(tune);
    if (result.verdict.status != Status::Pass) return;
    tune.frameworks = framework_flags(with_layout(base_, result.layout));
    if (result.oversubscribed) {
      result.verdict.add({Code::SharedCores,
                          "the ranks shared cores or GPUs, so this choice holds only here. With a device for each "
                          "rank, another layout may win."});
    }
  }

  /// Those that were not timed, and need less memory than any that is predicted to be quicker.
  void add_frugal_layouts(TuneResult& tune) const {
    int64_t least = INT64_MAX;
    for (const TunedLayout& timed : tune.layouts) least = std::min(least, timed.predicted_memory_bytes);
    std::vector<RankedLayout> rest = waiting_;
    std::ranges::stable_sort(rest, {}, [](const RankedLayout& one) { return one.predicted.seconds(); });
    for (const auto& [layout, predicted] : rest) {
      if (static_cast<double>(predicted.peak_memory_bytes) > 0.95 * static_cast<double>(least)) continue;
      least = predicted.peak_memory_bytes;
      tune.layouts.push_back({layout.text(), predicted.seconds(), least});
    }
  }

  Driver& driver_;
  const TuneArguments& arguments_;
  const Case& base_;
  const LayoutQuery& query_;
  Calibration calibration_;
  /// Of a layout's timed steps in the first round. A device's energy counter needs seconds.
  double first_seconds_ = arguments_.goal == "energy" ? 2 : 0.3;
  Rounds rounds_;
  std::vector<CollectiveResult> links_;
  std::vector<RankedLayout> waiting_;
  std::set<std::string> listed_;
  std::deque<Runner> runners_;
  std::vector<Runner*> field_;  ///< Those that can still win, the best first.
  Runner* gauge_ = nullptr;     ///< It gave the rate of the products.
  double started_ = seconds_now();
};

}  // namespace

ExitStatus tune_command(const TuneArguments& arguments, const Request& request) {
  // The default batch depends on the layout, and must not.
  Json keys = arguments.keys;
  const Strings fixed = layout_items(keys.value("layout", ""));
  keys["layout"] = "single";
  const Case alone = resolve_case(keys);
  if (alone.resume_from || !alone.inject.empty()) refuse("tune takes neither resume_from nor inject; remove it");
  if (!contains(alone.chosen, "batch") && !keys.contains("batch"))
    keys["batch"] = std::max<int64_t>(alone.workload.batch, arguments.world);
  const Case single = resolve_case(keys);
  for (const std::string& item : fixed) require_layout_item(item);
  LayoutQuery query{single.workload, arguments.world, arguments.memory_bytes > 0 ? arguments.memory_bytes : INT64_MAX,
                    fixed};

  if (!arguments.only_lists) require_free(request.output);
  const Machine machine = find_machine(request, arguments.world, single.engine->needs_python());
  const Json replicas = {{"layout", fmt::format("ddp={}", arguments.world)}, {"engine", single.engine->name}};
  const Placement placement = machine.place(request.devices, resolve_case(replicas));
  // A list for a given limit may be meant for another cluster.
  if (!arguments.only_lists || arguments.memory_bytes == 0)
    query.memory_bytes = std::min(query.memory_bytes, room_of_a_rank(machine, resolve_case(replicas), placement));
  if (query.memory_bytes == 0) {
    refuse(
        "{} do not fit the memory of these hosts; give more with --hosts, or predict with `isograd plan --calibration`",
        count_of(arguments.world, "rank"));
  }
  const LayoutList list = list_layouts(query, nominal_calibration(machine, placement, arguments.world));
  require_some(list, query);
  if (arguments.only_lists) {
    for (const RankedLayout& one : list.fitting) std::cout << one.layout.text() << '\n';
    return ExitStatus::AsExpected;
  }
  if (const auto problem =
          single.engine->needs_python() ? machine.python_problem(single.engine->packages) : std::nullopt)
    refuse("the {} engine needs Python, but {}", single.engine->name, *problem);

  keys["layout"] = list.fitting.front().layout.text();
  const Case base = resolve_case(keys);
  Driver driver(machine, request, {"tune", {}, {}, {}}, 1, placement.backend);
  driver.run([&] { Tuning(driver, arguments, base, query, placement).run(); });
  if (const Results results = driver.report().cases(); !results.empty()) {
    std::cout << '\n'
              << answer_text(*results.front(), driver.out())
              << findings_text({results.begin() + 1, results.end()}, driver.out());
  }
  return driver.close();
}

}  // namespace isograd
