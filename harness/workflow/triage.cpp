#include <iostream>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/workflow/triage_findings.hpp"
#include "harness/workflow/workflows.hpp"
#include "reports/formats/terminal.hpp"

namespace isograd {
namespace {

/// Their ranks are -1 where the last is meant.
std::vector<PlantedFault> parse_faults(const Strings& given) {
  using Kind = PlantedFault::Kind;
  const std::map<std::string, Kind> kinds = {{"bit-flip", Kind::OfEngine},           {"slow-rank", Kind::OfEngine},
                                             {"rank-dies", Kind::OfEngine},          {"rank-hangs", Kind::Hang},
                                             {"slow-link", Kind::SlowLink},          {"cut-link", Kind::CutLink},
                                             {"corrupt-transfer", Kind::CorruptLink}};
  Strings names;
  for (const auto& [name, kind] : kinds) names.push_back(name);
  std::vector<PlantedFault> faults;
  for (const std::string& item : given) {
    const Strings sides = split(lower(trim(item)), '@');
    if (!kinds.contains(sides.front()))
      refuse("--inject {} is no fault of a device or a link; {}", quote(item), suggest(sides.front(), names));
    PlantedFault& fault = faults.emplace_back(PlantedFault{kinds.at(sides.front()), sides.front(), -1});
    if (sides.size() == 1) continue;
    const Strings ends = split(sides.back(), '-');
    const auto rank = [](const std::string& text) { return std::min(parse_integer(text).value_or(-1), largest_world); };
    const bool is_link = fault.kind != Kind::OfEngine && fault.kind != Kind::Hang;
    if (sides.size() > 2 || ends.size() > (is_link ? 2U : 1U) || rank(ends.front()) < 0 || rank(ends.back()) < 0 ||
        (ends.size() == 2 && rank(ends.front()) == rank(ends.back())))
      refuse("--inject {} names no place; write bit-flip@3 for a rank, or slow-link@2-5 for a pair", quote(item));
    fault.rank = static_cast<int>(rank(ends.front()));
    if (ends.size() == 2) fault.peer = static_cast<int>(rank(ends.back()));
  }
  return faults;
}

void place_faults(std::vector<PlantedFault>& faults, int ranks) {
  std::set<int> with_faulty_engine;
  for (PlantedFault& fault : faults) {
    if (fault.rank < 0) fault.rank = ranks - 1;
    if (const int last = std::max(fault.rank, fault.peer.value_or(0)); last >= ranks)
      refuse("--inject {} is for rank {}, but the ranks are 0 to {}", fault.name, last, ranks - 1);
    if (fault.kind > PlantedFault::Kind::Hang && ranks == 1) refuse("--inject {} needs two ranks or more", fault.name);
    if (fault.kind == PlantedFault::Kind::OfEngine && !with_faulty_engine.insert(fault.rank).second)
      refuse("--inject gives rank {} two faults; move one, as in {}@0", fault.rank, fault.name);
  }
}

/// A GPU shows its speed and its faults only with products that fill it.
Case training_case(const Json& given, bool on_gpus) {
  Json keys = {{"steps", 2}, {"timed_steps", 18}};
  if (on_gpus && !given.contains("model")) {
    keys.update({{"model", "llama-small"},
                 {"precision", "bf16"},
                 {"layers", 2},
                 {"hidden", 2048},
                 {"heads", 16},
                 {"ffn", 5632},
                 {"batch", 8},
                 {"seq_len", 1024}});
  }
  keys.update(given);
  Case c = resolve_case(keys);
  if (c.script || !c.engine->follows_plan || c.world_size() > 1 || c.resume_from || !c.inject.empty())
    refuse("triage trains with isograd's own engine on each device alone; give --set only keys of the workload");
  return c;
}

class Triage {
 public:
  Triage(Driver& driver, Cluster& cluster, const TriageArguments& arguments, TriageJob job, CaseResult blank)
      : driver_(driver),
        cluster_(cluster),
        placement_(job.job.placement),
        traces_(job.job.cases.front().trace),
        blank_(std::move(blank)),
        fleet_(driver, cluster, std::move(job), arguments.timeout),
        // Two CPU ranks of one host differ threefold by the caches that they share.
        links_({cluster.host_of, [this](Pair pair) { return link_kind(pair); }, on_cpus() ? 4.0 : 2.0,
                arguments.all_pairs}) {
    // A CPU rank is half as fast again while the core's other thread idles.
    evidence_.clock_slowdown = arguments.slowdown > 0 ? arguments.slowdown : (on_cpus() ? 2 : 1.2);
    for (int rank = 0; rank < std::ssize(cluster.host_of); ++rank) evidence_.devices.push_back(describe_device(rank));
  }

  void run() {
    try {
      publish(false);
      train();
      vote();
      compare_speeds();
      pair_ranks();
      fleet_.dismiss();
      publish(true);
    } catch (const FindingError& error) {
      publish(false, error.finding());
    }
  }

 private:
  bool on_cpus() const { return placement_.device == "cpu"; }

  TriagedDevice describe_device(int rank) const {
    TriagedDevice device{rank, cluster_.names[cluster_.host_of[rank]], placement_.device, "unknown"};
    if (!cluster_.is_reachable(rank)) return device;
    const Host& host = cluster_.host(rank);
    device.kind = host.cpu;
    if (on_cpus()) return device;
    const size_t index = cluster_.local_rank(rank) % host.libraries.gpus.size();
    device.device += fmt::format(":{}", index);
    device.kind = host.libraries.gpus[index].name;
    return device;
  }

  std::string link_kind(Pair pair) const {
    const auto [first, second] = std::minmax(evidence_.devices[pair.first].kind, evidence_.devices[pair.second].kind);
    std::string wiring;
    if (!on_cpus() && cluster_.host_of[pair.first] == cluster_.host_of[pair.second] &&
        cluster_.is_reachable(pair.first)) {
      const std::vector<Strings>& links = cluster_.host(pair.first).gpu_links;
      if (!links.empty())
        wiring =
            links[cluster_.local_rank(pair.first) % links.size()].at(cluster_.local_rank(pair.second) % links.size());
    }
    return fmt::format("{}, {}, {}", first, second, wiring);
  }

  /// Whatever ends the command then finds a report that is true.
  void publish(bool has_ended, const std::optional<Finding>& trouble = {}) {
    CaseResult result = blank_;
    conclude_triage(cluster_, evidence_, links_, result);
    Verdict verdict = result.verdict;
    if (!has_ended) {
      std::erase_if(verdict.findings, [](const Finding& finding) { return finding.code == Code::NotSettled; });
      if (verdict.cause() == nullptr) verdict.status = Status::Pass;
      verdict.add(trouble.value_or(Finding{Code::Interrupted, "the triage has not ended, so more may be at fault."}));
    }
    result.conclude(std::move(verdict));
    result.seconds = seconds_now() - started_;
    driver_.publish(0, std::move(result));
  }

  std::vector<int> working_ranks() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(evidence_.devices); ++rank) {
      if (cluster_.is_reachable(rank) && !evidence_.dead.contains(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  /// What those say that do it, at the first try or the second.
  std::map<int, Json> ask(Order::Task task, const std::vector<int>& ranks) {
    std::map<int, Json> said;
    std::vector<int> lost;
    for (const auto& [rank, answer] : fleet_.give({task, ranks})) {
      if (answer.said) said[rank] = *answer.said;
      if (!answer.said) lost.push_back(rank);
    }
    if (!lost.empty()) std::cerr << numbered("rank", lost) << " did not finish, and will try again\n";
    for (const auto& [rank, answer] : fleet_.give({task, lost})) {
      if (answer.said) said[rank] = *answer.said;
      if (answer.said) evidence_.revived.push_back(rank);
      if (!answer.said) evidence_.dead[rank] = answer;
    }
    return said;
  }

  /// Keeps each device's first digest, and its best times.
  void train(const std::vector<int>& ranks) {
    for (const auto& [rank, said] : ask(Order::Task::Train, ranks)) {
      const auto training = decode<Training>(said);
      TriagedDevice& device = evidence_.devices[rank];
      device.health = Health::Sound;
      if (!device.digest) device.digest = training.digest;
      if (device.digest != training.digest) hearings_[rank].repeats = false;
      device.step_seconds = std::min(device.step_seconds.value_or(INFINITY), training.seconds);
      device.cpu_seconds = std::min(device.cpu_seconds.value_or(INFINITY), training.cpu_seconds);
    }
  }

  void train() {
    std::cerr << "training on " << count_of(std::ssize(working_ranks()), "device") << '\n';
    train(working_ranks());
    publish(false);
  }

  void vote() {
    const std::vector<int> heard = representatives(evidence_.devices);
    std::cerr << "asking the oracle about " << count_of(std::ssize(heard), "result") << '\n';
    for (const auto& [rank, said] : ask(Order::Task::Trace, heard)) {
      refresh_folder(traces_);
      const Verdict& verdict = evidence_.oracle[rank] = driver_.judge_now(trace_of_rank(traces_, rank)).first;
      hearings_[rank].fails = verdict.status == Status::Fail;
      fs::remove_all(trace_of_rank(traces_, rank));
    }
    if (const std::vector<int> tied = count_votes(evidence_.devices, hearings_).undecided; !tied.empty()) train(tied);
    evidence_.vote = count_votes(evidence_.devices, hearings_);
    evidence_.has_voted = !evidence_.oracle.empty();
    publish(false);
  }

  void compare_speeds() {
    const bool is_shared = placement_.shares_devices || (on_cpus() && placement_.shares_cores);
    if (is_shared) evidence_.why_no_clock = on_cpus() ? "the ranks share cores" : "the ranks share GPUs";
    const auto clock = [&](const TriagedDevice& device) {
      const bool lost_its_core = on_cpus() && device.cpu_seconds.value_or(0) < 0.8 * device.step_seconds.value_or(0);
      if (lost_its_core && !is_shared) evidence_.why_no_clock = "other work took the cores of some ranks";
      return is_shared || lost_its_core ? std::nullopt : device.step_seconds;
    };
    const auto cpu_time = [&](const TriagedDevice& device) { return on_cpus() ? device.cpu_seconds : std::nullopt; };
    for (int again = 0;; ++again) {
      evidence_.by_clock = lags_of(evidence_.devices, clock);
      evidence_.by_cpu_time = lags_of(evidence_.devices, cpu_time);
      std::vector<int> slow;
      for (const Lag& lag : slow_devices(evidence_)) slow.push_back(lag.rank);
      if (slow.empty() || again == 2) break;
      std::cerr << "timing " << numbered("rank", slow) << " again\n";
      train(slow);
    }
    // A device that has not repeated its own bits is wrong, even if its first were the majority's.
    for (const auto& [rank, hearing] : hearings_) {
      Vote& vote = evidence_.vote;
      if (!hearing.repeats && !contains(vote.overruled, rank) && !contains(vote.undecided, rank) &&
          !contains(vote.outvoted, rank))
        vote.outvoted.push_back(rank);
    }
    publish(false);
  }

  void pair_ranks() {
    // Pairs that would share cores take turns.
    const bool takes_turns = placement_.shares_devices || placement_.shares_cores;
    const size_t at_once = takes_turns ? 1 : evidence_.devices.size();
    for (std::vector<Pair> round = next_round(); !round.empty(); round = next_round()) {
      std::cerr << "round " << links_.rounds() << ": " << count_of(std::ssize(round), "pair") << '\n';
      for (size_t first = 0; first < round.size(); first += at_once)
        exchange(std::span(round).subspan(first, std::min(at_once, round.size() - first)));
      publish(false);
    }
  }

  /// A device that is at fault would cast doubt on its links.
  std::vector<Pair> next_round() {
    for (int rank = 0; rank < std::ssize(evidence_.devices); ++rank) {
      if (!cluster_.is_reachable(rank) || evidence_.dead.contains(rank)) links_.leave_out(rank);
    }
    for (const std::vector<int>& ranks : {evidence_.vote.outvoted, evidence_.vote.overruled}) {
      for (const int rank : ranks) links_.leave_out(rank);
    }
    for (const Lag& lag : slow_devices(evidence_)) links_.leave_out(lag.rank);
    return links_.next_round();
  }

  void exchange(std::span<const Pair> pairs) {
    Order order{Order::Task::Pair};
    for (const auto& [one, other] : pairs) append(order.ranks, {one, other});
    const std::map<int, Fleet::Answer> answers = fleet_.give(order);
    for (const Pair& pair : pairs) {
      if (!answers.contains(pair.first) || !answers.contains(pair.second)) continue;
      const Fleet::Answer& answer = answers.at(pair.first);
      if (!answer.said) {
        evidence_.dead_pairs[pair] = answer;
        links_.take(pair, {Health::Dead});
        continue;
      }
      const auto [is_right, bytes, seconds, cpu_seconds] = decode<PairExchange>(*answer.said);
      const auto carried = static_cast<double>(bytes);
      links_.take(pair, {is_right ? Health::Sound : Health::Corrupt, carried / seconds,
                         carried / (placement_.backend == "nccl" ? seconds : cpu_seconds)});
    }
  }

  Driver& driver_;
  Cluster& cluster_;
  Placement placement_;
  fs::path traces_;
  CaseResult blank_;
  Fleet fleet_;
  TriageEvidence evidence_;
  LinkSearch links_;
  std::map<int, Hearing> hearings_;
  double started_ = seconds_now();
};

}  // namespace

ExitStatus triage_command(const TriageArguments& arguments, const Request& request) {
  std::vector<PlantedFault> faults = parse_faults(arguments.faults);
  training_case(arguments.keys, /*on_gpus=*/false);
  require_free(request.output);
  Cluster cluster(request, arguments.world, std::max(arguments.timeout, 10.0));
  const Machine& machine = cluster.machine;
  const auto ranks = static_cast<int>(cluster.host_of.size());
  place_faults(faults, ranks);
  int reached = 0;
  for (const Host& host : machine.hosts) reached += host.slots;
  Json replicas = {{"layout", fmt::format("ddp={}", reached)}};
  const Placement placement = machine.place(request.devices, resolve_case(replicas));
  const Case c = training_case(arguments.keys, placement.device != "cpu");
  Json all = c.config;
  all.update(replicas);
  all.update({{"world", reached}, {"batch", c.workload.batch * reached}});
  const std::optional<std::string> obstacle = machine.obstacle(resolve_case(all), placement);

  CaseResult blank = describe_case(c);
  blank.id = fmt::format("triage.{}.{}", blank.model, blank.precision);
  blank.world_size = ranks;
  blank.device = placement.device;
  blank.backend = placement.backend;
  blank.oversubscribed = placement.shares_devices || (placement.device == "cpu" && placement.shares_cores);
  blank.reproduce = command_line(request.output, arguments.words);
  Driver driver(machine, request, {"triage", {}, {}, {}}, 1, placement.backend);
  driver.run([&] {
    if (obstacle) {
      blank.conclude(Verdict::without_evidence({Code::Unsupported, *obstacle + "."}));
      driver.publish(0, blank);
      return;
    }
    const Job job{1, placement, {}, {{fs::absolute(driver.scratch()), c.config}}, {}, {}};
    Triage(driver, cluster, arguments, {job, {}, faults}, blank).run();
  });
  if (const Results results = driver.report().cases(); !results.empty())
    std::cout << '\n' << answer_text(*results.front(), driver.out());
  return driver.close();
}

}  // namespace isograd
