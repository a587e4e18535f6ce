#include "harness/workflow/triage_findings.hpp"

#include <ranges>

namespace isograd {
namespace {

class TriageReport {
 public:
  TriageReport(const Cluster& cluster, const TriageEvidence& evidence, const LinkSearch& links)
      : cluster_(cluster),
        evidence_(evidence),
        search_(links),
        blames_(links.blames()),
        result_{evidence.devices, links.links(), links.rounds(), {}} {}

  void conclude(CaseResult& result) {
    take_oracle();
    add_dead_hosts();
    add_dead_devices();
    add_wrong_devices();
    add_slow_devices();
    add_links();
    add_doubts();
    add_ranks();
    for (const int host : hosts_to_exclude(blames_, cluster_.host_of)) result_.exclude.push_back(cluster_.names[host]);
    result.conclude(std::move(verdict_));
    result.triage = std::move(result_);
  }

 private:
  /// "rank 3 (node4)", "ranks 0 to 7 (node1)".
  std::string named(const std::vector<int>& ranks) const {
    Strings places;
    for (const int rank : ranks) {
      const TriagedDevice& device = result_.devices[rank];
      const bool names_gpu = ranks.size() == 1 && device.device.find(':') != std::string::npos;
      const std::string place = printable(device.host) + (names_gpu ? ", " + device.device : "");
      if (!contains(places, place)) places.push_back(place);
    }
    return fmt::format("{} ({})", numbered("rank", ranks), some_of(places, 8));
  }

  void blame(Health health, const Finding& finding) {
    for (const int rank : finding.ranks) {
      result_.devices[rank].health = std::max(result_.devices[rank].health, health);
      blames_.push_back({health, {rank}, true});
    }
    verdict_.add(finding);
  }

  void check(const char* name, bool has_run, bool fails, std::optional<double> used, const std::string& note) {
    const CheckStatus status = fails ? CheckStatus::Fail : (has_run ? CheckStatus::Pass : CheckStatus::NotRun);
    verdict_.checks.push_back({name, status, has_run ? used : std::nullopt, {}, {}, note});
  }

  bool is_wrong_everywhere() const {
    const auto voters = std::ranges::count_if(result_.devices, [](const auto& one) { return one.digest.has_value(); });
    const auto doubts_judge = [](const auto& entry) { return entry.second.is_caused_by(Code::BaselineInexact); };
    return std::ssize(evidence_.vote.overruled) == voters &&
           (voters > 2 || std::ranges::any_of(evidence_.oracle, doubts_judge));
  }

  /// Its checks of the commonest result are the case's.
  void take_oracle() {
    verdict_.status = Status::Pass;
    for (const int rank : representatives(evidence_.devices)) {
      if (!evidence_.oracle.contains(rank)) continue;
      const Verdict& own = evidence_.oracle.at(rank);
      if (verdict_.checks.empty()) {
        verdict_.checks = own.checks;
        verdict_.curve = own.curve;
        verdict_.gradients = own.gradients;
        verdict_.metrics.gradient_error = own.metrics.gradient_error;
      }
      const bool is_blamed = contains(evidence_.vote.outvoted, rank) || contains(evidence_.vote.overruled, rank);
      if (own.cause() == nullptr || (is_blamed && !is_wrong_everywhere())) continue;
      Finding finding = *own.cause();
      finding.ranks = {rank};
      if (is_blamed) finding.message += " No device does better, so suspect the software that they share.";
      verdict_.add(finding);
    }
  }

  void add_dead_hosts() {
    for (const auto& [name, why] : cluster_.unreachable) {
      Finding finding =
          finding_of({Code::DeadHost}, "no rank starts on {} from {}, so that host or its link is down: {}",
                     printable(name), printable(cluster_.machine.local.name), why.message);
      finding.details = why.details;
      for (const TriagedDevice& device : result_.devices) {
        if (device.host == name) finding.ranks.push_back(device.rank);
      }
      blame(Health::Dead, finding);
    }
  }

  void add_dead_devices() {
    for (const auto& [rank, answer] : evidence_.dead) {
      Finding finding = finding_of({Code::DeadDevice, {}, {rank}}, "{} {}, twice, while it trained alone.",
                                   named({rank}), answer.trouble);
      finding.details = answer.output;
      blame(Health::Dead, finding);
    }
  }

  std::string oracles_word(const std::vector<int>& ranks) const {
    for (const int rank : ranks) {
      if (!evidence_.oracle.contains(rank)) continue;
      const Verdict& verdict = evidence_.oracle.at(rank);
      if (verdict.cause() == nullptr)
        return " A further run there was right within rounding, so the error is small, or comes and goes.";
      return fmt::format(" The oracle finds {} there.", verdict.cause()->code.text());
    }
    return "";
  }

  void add_wrong_devices() {
    const auto& [outvoted, overruled, undecided] = evidence_.vote;
    if (!outvoted.empty()) {
      blame(Health::Corrupt, finding_of({Code::CorruptDevice, {}, outvoted},
                                        "{} got other bits from the same training than most devices of that kind.{}",
                                        named(outvoted), oracles_word(outvoted)));
    }
    if (!overruled.empty() && !is_wrong_everywhere()) {
      blame(Health::Corrupt, finding_of({Code::CorruptDevice, {}, overruled},
                                        "{} trained wrongly. No majority could say so, so it was run again.{}",
                                        named(overruled), oracles_word(overruled)));
    }
    if (!undecided.empty()) {
      verdict_.add(finding_of({Code::NotSettled, {}, undecided},
                              "{} get different bits from the same training, with no majority, and each is right "
                              "within rounding. Compare their drivers and libraries, or add a device of that kind.",
                              named(undecided)));
    }
    for (const int rank : undecided) result_.devices[rank].health = Health::Doubtful;
    check("bits", evidence_.has_voted, !outvoted.empty() || !overruled.empty(), {},
          evidence_.has_voted ? "the check is exact" : "no device got that far");
  }

  void add_slow_devices() {
    const std::vector<Lag> slow = slow_devices(evidence_);
    for (const Lag& lag : slow) {
      const bool by_clock = std::ranges::count(evidence_.by_clock, lag.rank, &Lag::rank) > 0;
      blame(Health::Slow, finding_of({Code::SlowDevice, {}, {lag.rank}},
                                     "{} needs {}{} for a step at best, {} times the {} of its like.",
                                     named({lag.rank}), format_seconds(lag.seconds), by_clock ? "" : " of CPU time",
                                     significant(lag.seconds / lag.usual, 2), format_seconds(lag.usual)));
    }
    const auto add_check = [&](const char* name, const std::vector<Lag>& lags, double limit, const std::string& note) {
      double used = 0;
      for (const Lag& lag : lags) used = std::max(used, (lag.seconds / lag.usual - 1) / (limit - 1));
      check(name, !lags.empty(), used > 1, used, note);
    };
    const bool lacks_like = evidence_.by_clock.empty() && evidence_.why_no_clock.empty();
    add_check("speed", evidence_.by_clock, evidence_.clock_slowdown,
              lacks_like ? "no two devices are of one kind" : evidence_.why_no_clock);
    if (!evidence_.by_cpu_time.empty()) add_check("cpu_time", evidence_.by_cpu_time, cpu_time_slowdown, "");
  }

  Finding link_finding(Health health, bool of_ranks, const std::vector<Blame>& blames) const {
    const Code code =
        health == Health::Dead ? Code::DeadLink : (health == Health::Slow ? Code::SlowLink : Code::CorruptLink);
    std::set<int> ranks;
    Strings links;
    double share = 0;
    const Fleet::Answer* dead = nullptr;
    for (const Blame& blame : blames) {
      ranks.insert(blame.ranks.begin(), blame.ranks.end());
      links.push_back(fmt::format("{} and {}", named({blame.ranks.front()}), named({blame.ranks.back()})));
      share = std::max(share, blame.share_of_usual);
      for (const Pair& pair : blame.pairs)
        dead = evidence_.dead_pairs.contains(pair) ? &evidence_.dead_pairs.at(pair) : dead;
    }
    std::string symptom = "changes whole numbers on their way";
    if (health == Health::Slow)
      symptom = fmt::format("has {}% of the speed of like links", significant(100 * share, 2));
    if (health == Health::Dead && dead != nullptr) symptom = fmt::format("is dead: a rank on it {}", dead->trouble);
    const std::vector all(ranks.begin(), ranks.end());
    Finding finding =
        of_ranks
            ? finding_of({code, {}, all}, "the link of {} {}. Its partners work with others.", named(all), symptom)
            : finding_of(
                  {code, {}, all}, "the link between {} {}{}. Neither end stands out, and leaving one out avoids it.",
                  links.front(), symptom, links.size() > 1 ? fmt::format(", like {} more", links.size() - 1) : "");
    if (health == Health::Dead && dead != nullptr) finding.details = dead->output;
    return finding;
  }

  void add_links() {
    std::map<std::pair<Health, bool>, std::vector<Blame>> alike;
    for (const Blame& blame : blames_) {
      if (blame.is_confirmed && !blame.pairs.empty()) alike[{blame.health, blame.ranks.size() == 1}].push_back(blame);
    }
    std::set<Health> seen;
    for (const auto& [key, blames] : alike | std::views::reverse) {
      verdict_.add(link_finding(key.first, key.second, blames));
      seen.insert(key.first);
    }
    const auto ranks = std::ssize(result_.devices);
    check("links", !result_.links.empty(), seen.contains(Health::Dead) || seen.contains(Health::Corrupt), {},
          fmt::format("{} of {}, in {}", result_.links.size(), count_of(ranks * (ranks - 1) / 2, "pair"),
                      count_of(result_.rounds, "round")));
    check("link_speed", search_.compares_speeds(), seen.contains(Health::Slow), {},
          search_.compares_speeds() ? "against links of the same kind" : "no two links are of one kind");
  }

  void add_doubts() {
    const auto ends_of = [](const std::vector<Pair>& pairs) {
      std::set<int> ranks;
      for (const auto& [one, other] : pairs) ranks.insert({one, other});
      return std::vector(ranks.begin(), ranks.end());
    };
    std::vector<Pair> unconfirmed;
    for (const Blame& blame : blames_) append(unconfirmed, blame.is_confirmed ? std::vector<Pair>{} : blame.pairs);
    if (const std::vector<int> ranks = ends_of(unconfirmed); !ranks.empty()) {
      verdict_.add(finding_of({Code::NotSettled, {}, ranks},
                              "{} among {} looked bad, but could not be tried often enough.",
                              count_of(std::ssize(unconfirmed), "link"), named(ranks)));
    }
    std::vector<int> revived = ends_of(search_.revived());
    append(revived, evidence_.revived);
    if (!revived.empty())
      verdict_.add(
          finding_of({Code::NotRepeated, {}, revived}, "{} hung or crashed once, and then worked.", named(revived)));
    if (const auto doubtful = std::ranges::count(result_.links, Health::Doubtful, &TriagedLink::health); doubtful > 0) {
      verdict_.add(finding_of({Code::SharedCores},
                              "the speed of {} is not judged, since other work took the ranks' cores.",
                              count_of(doubtful, "link")));
    }
  }

  void add_ranks() {
    for (const TriagedDevice& device : result_.devices) {
      RankResult& rank = verdict_.ranks.emplace_back();
      rank.rank = device.rank;
      rank.host = device.host;
      rank.device = device.device;
      rank.explain_gaps("triage gives its figures under triage.devices");
    }
    verdict_.metrics.explain_gaps("triage does not measure it");
  }

  const Cluster& cluster_;
  const TriageEvidence& evidence_;
  const LinkSearch& search_;
  std::vector<Blame> blames_;  ///< Those of devices have no pairs.
  TriageResult result_;
  Verdict verdict_;
};

}  // namespace

std::vector<Lag> slow_devices(const TriageEvidence& evidence) {
  std::vector<Lag> slow;
  const auto add = [&](const std::vector<Lag>& lags, double slowdown) {
    for (const Lag& lag : lags) {
      if (lag.seconds > slowdown * lag.usual && std::ranges::count(slow, lag.rank, &Lag::rank) == 0)
        slow.push_back(lag);
    }
  };
  add(evidence.by_clock, evidence.clock_slowdown);
  add(evidence.by_cpu_time, cpu_time_slowdown);
  return slow;
}

void conclude_triage(const Cluster& cluster, const TriageEvidence& evidence, const LinkSearch& links,
                     CaseResult& result) {
  TriageReport(cluster, evidence, links).conclude(result);
}

}  // namespace isograd
