#include "harness/search/link_search.hpp"

#include <bit>
#include <ranges>
#include <set>

#include "harness/support/statistics.hpp"

namespace isograd {
namespace {

constexpr int slow_tries = 3;
constexpr int most_tries = 5;

int levels_of(int ranks) { return static_cast<int>(std::bit_width(static_cast<unsigned>(std::max(ranks - 1, 0)))); }
bool is_bad(Health health) { return health > Health::Doubtful; }
int other_end(Pair pair, int rank) { return pair.first + pair.second - rank; }

/// The circle method of a round-robin tournament.
std::vector<std::vector<Pair>> every_pair(int ranks) {
  const int circle = ranks - 1 + ranks % 2;
  std::vector<std::vector<Pair>> rounds(circle);
  for (int a = 0; a < ranks; ++a) {
    for (int b = a + 1; b < ranks; ++b) rounds[(b == circle ? 2 * a : a + b) % circle].emplace_back(a, b);
  }
  return rounds;
}

/// How many bad tries it takes to blame one link.
int tries_to_confirm(Health health) {
  return health == Health::Corrupt ? 1 : (health == Health::Dead ? 2 : slow_tries);
}

}  // namespace

std::vector<std::vector<Pair>> survey_rounds(int ranks, bool all_pairs) {
  const int levels = levels_of(ranks);
  if (all_pairs || ranks <= 2 * levels + 2) return every_pair(ranks);
  std::vector<std::vector<Pair>> rounds;
  const auto add = [&](unsigned mask) {
    std::vector<Pair>& round = rounds.emplace_back();
    for (int rank = 0; rank < ranks; ++rank) {
      const auto peer = static_cast<int>(static_cast<unsigned>(rank) ^ mask);
      if (rank < peer && peer < ranks) round.emplace_back(rank, peer);
    }
  };
  for (int level = 0; level < levels; ++level) add(1U << level);
  // A rank and the next differ in all bits up to some level.
  for (int level = 2; level <= levels; ++level) add((1U << level) - 1);
  return rounds;
}

LinkSearch::LinkSearch(Rules rules)
    : rules_(std::move(rules)),
      survey_(survey_rounds(static_cast<int>(rules_.hosts.size()), rules_.all_pairs)),
      is_usable_(rules_.hosts.size(), true),
      looks_left_(most_tries + levels_of(static_cast<int>(rules_.hosts.size()))) {}

std::vector<Pair> LinkSearch::next_round() {
  // Each further pair of such a rank would cost a timeout.
  for (const Blame& blame : blames()) {
    if (blame.is_confirmed && blame.health == Health::Dead && blame.ranks.size() == 1) leave_out(blame.ranks.front());
  }
  std::vector<Pair> round;
  for (; round.empty() && surveyed_ < survey_.size(); ++surveyed_) {
    std::ranges::copy_if(survey_[surveyed_], std::back_inserter(round),
                         [&](Pair pair) { return is_usable_[pair.first] && is_usable_[pair.second]; });
  }
  if (round.empty() && looks_left_-- > 0) round = second_looks();
  rounds_ += static_cast<int>(!round.empty());
  return round;
}

void LinkSearch::take(Pair pair, const PairOutcome& outcome) {
  Link& link = links_[pair];
  link.kind = fmt::format("{} {}", crosses(pair), rules_.kind(pair));
  link.tries.push_back(outcome);
}

/// Few pairs run then, so one that was slow only for the others' traffic is cleared.
std::vector<Pair> LinkSearch::second_looks() const {
  std::vector<Pair> round;
  std::vector<bool> is_free = is_usable_;
  const auto add = [&](Pair pair) {
    if (!is_free[pair.first] || !is_free[pair.second]) return;
    is_free[pair.first] = is_free[pair.second] = false;
    round.push_back(pair);
  };
  const auto tries = [&](Pair pair) { return std::ssize(links_.at(pair).tries); };
  for (Blame& blame : blames()) {
    std::ranges::stable_sort(blame.pairs, {}, tries);
    for (const Pair& pair : blame.is_confirmed ? std::vector<Pair>{} : blame.pairs) add(pair);
  }
  std::vector<bool> has_met(is_usable_.size(), false);
  for (const auto& [pair, reading] : read()) {
    has_met[pair.first] = has_met[pair.second] = true;
    if (reading.health == Health::Doubtful && tries(pair) < most_tries) add(pair);
  }
  // All its partners were left out.
  for (int rank = 0; rank < std::ssize(has_met); ++rank) {
    for (int peer = 0; !has_met[rank] && is_free[rank] && peer < std::ssize(has_met); ++peer) {
      if (peer != rank) add(std::minmax(rank, peer));
    }
  }
  return round;
}

LinkSearch::Reading LinkSearch::read(const Link& link, double usual) const {
  const auto count = [&](Health health) {
    return static_cast<int>(std::ranges::count(link.tries, health, &PairOutcome::health));
  };
  const double best = std::ranges::max(link.tries, {}, &PairOutcome::bytes_per_second).bytes_per_second;
  if (count(Health::Corrupt) > 0) return {Health::Corrupt, count(Health::Corrupt), best};
  if (count(Health::Sound) == 0) return {Health::Dead, count(Health::Dead)};
  const double least = usual / rules_.slowdown;
  if (best >= least) return {Health::Sound, 0, best};
  const auto undisturbed = static_cast<int>(std::ranges::count_if(link.tries, [&](const PairOutcome& outcome) {
    return outcome.health == Health::Sound && outcome.bytes_per_busy_second < least;
  }));
  const bool can_be_confirmed = undisturbed + most_tries - std::ssize(link.tries) >= slow_tries;
  return {undisturbed > 0 && can_be_confirmed ? Health::Slow : Health::Doubtful, undisturbed, best, best / usual};
}

LinkSearch::Readings LinkSearch::read() const {
  std::map<std::string, std::vector<double>> speeds;
  for (const Link& link : std::views::values(links_)) {
    if (const double speed = read(link, 0).bytes_per_second; speed > 0) speeds[link.kind].push_back(speed);
  }
  // One bad host among four has half of the links, and among three most of them.
  std::map<std::string, double> usual;
  for (const auto& [kind, all] : speeds) usual[kind] = quantile(all, all.size() > 3 ? 0.75 : 1);
  Readings readings;
  for (const auto& [pair, link] : links_) readings.emplace_hint(readings.end(), pair, read(link, usual[link.kind]));
  return readings;
}

std::vector<Blame> LinkSearch::blame_ranks(Health health, Readings& unexplained) const {
  // A host's adapter carries only the links that leave it, so each rank has two ends.
  using End = std::pair<int, bool>;
  std::map<End, std::vector<Pair>> bad;
  std::map<End, int> sound;
  for (const auto& [pair, reading] : unexplained) {
    for (const int rank : {pair.first, pair.second}) {
      if (reading.health == health) bad[{rank, crosses(pair)}].push_back(pair);
      if (reading.health < health && reading.health != Health::Doubtful) ++sound[{rank, crosses(pair)}];
    }
  }
  std::vector<std::pair<End, std::vector<Pair>>> suspects(bad.begin(), bad.end());
  std::ranges::stable_sort(suspects, std::greater(), [&](const auto& suspect) {
    return std::pair(!is_usable_[suspect.first.first], suspect.second.size());
  });
  std::vector<Blame> blames;
  for (auto& [end, pairs] : suspects) {
    std::erase_if(pairs, [&](Pair pair) { return !unexplained.contains(pair); });
    std::set<int> witnesses;
    for (const Pair& pair : pairs) {
      const int peer = other_end(pair, end.first);
      if (sound[{peer, end.second}] > 0) witnesses.insert(end.second ? rules_.hosts[peer] : peer);
    }
    if (witnesses.size() < 2 || std::ssize(pairs) <= sound[end]) continue;
    blames.push_back(blame_rank(health, end.first, pairs, unexplained));
  }
  return blames;
}

Blame LinkSearch::blame_rank(Health health, int rank, const std::vector<Pair>& pairs, Readings& unexplained) {
  Blame blame{health, {rank}, false, pairs};
  int repeats = 0;
  for (const Pair& pair : pairs) {
    const Reading reading = unexplained.extract(pair).mapped();
    blame.share_of_usual = std::max(blame.share_of_usual, reading.share_of_usual);
    repeats += reading.bad_tries - 1;
  }
  // Slowness must outlast the survey, in which something else may have used the host's link.
  blame.is_confirmed = repeats + 1 >= tries_to_confirm(health) || (health == Health::Dead && pairs.size() > 2);
  return blame;
}

std::vector<Blame> LinkSearch::blames() const {
  Readings unexplained = read();
  std::vector<Blame> blames;
  for (const Health health : {Health::Dead, Health::Corrupt, Health::Slow})
    append(blames, blame_ranks(health, unexplained));
  for (const auto& [pair, reading] : unexplained) {
    // A rank that has been left out is to blame already.
    if (!is_bad(reading.health) || !is_usable_[pair.first] || !is_usable_[pair.second]) continue;
    blames.push_back({reading.health,
                      {pair.first, pair.second},
                      reading.bad_tries >= tries_to_confirm(reading.health),
                      {pair},
                      reading.share_of_usual});
  }
  return blames;
}

std::vector<TriagedLink> LinkSearch::links() const {
  std::vector<TriagedLink> links;
  for (const auto& [pair, reading] : read()) {
    links.push_back({pair.first, pair.second, reading.health,
                     reading.bytes_per_second > 0 ? std::optional(reading.bytes_per_second) : std::nullopt});
  }
  return links;
}

std::vector<Pair> LinkSearch::revived() const {
  std::vector<Pair> pairs;
  for (const auto& [pair, link] : links_) {
    const auto dead = std::ranges::count(link.tries, Health::Dead, &PairOutcome::health);
    if (dead > 0 && dead < std::ssize(link.tries)) pairs.push_back(pair);
  }
  return pairs;
}

bool LinkSearch::compares_speeds() const {
  std::set<std::string> kinds;
  return std::ranges::any_of(links_, [&](const auto& entry) { return !kinds.insert(entry.second.kind).second; });
}

std::vector<int> hosts_to_exclude(const std::vector<Blame>& blames, const std::vector<int>& hosts) {
  std::set<int> excluded;
  std::set<Pair> links;
  for (const Blame& blame : blames) {
    if (!blame.is_confirmed) continue;
    if (blame.ranks.size() == 1) excluded.insert(hosts[blame.ranks.front()]);
    links.emplace(hosts[blame.ranks.front()], hosts[blame.ranks.back()]);
  }
  const auto is_covered = [&](Pair link) { return excluded.contains(link.first) || excluded.contains(link.second); };
  for (std::erase_if(links, is_covered); !links.empty(); std::erase_if(links, is_covered)) {
    std::map<int, int> counts;
    for (const auto& [one, other] : links) {
      ++counts[one];
      ++counts[other];
    }
    // The last among equals, since isograd usually runs on the first host.
    excluded.insert(
        std::ranges::max_element(counts.rbegin(), counts.rend(), {}, &std::pair<const int, int>::second)->first);
  }
  return {excluded.begin(), excluded.end()};
}

}  // namespace isograd
