#pragma once

#include <functional>

#include "reports/model/triage_result.hpp"

namespace isograd {

using Pair = std::pair<int, int>;  ///< The lower rank first.

/// Each rank is in one pair of a round at most. A few ranks meet all others. Many meet those of a hypercube, which
/// cross every level of a tree of switches, and their neighbours in a ring: 2 log2(ranks) - 1 rounds.
std::vector<std::vector<Pair>> survey_rounds(int ranks, bool all_pairs);

/// What one exchange of a pair showed.
struct PairOutcome {
  Health health = Health::Sound;  ///< Or Corrupt, or Dead.
  double bytes_per_second = 0;
  double bytes_per_busy_second = 0;  ///< Without the time for which other work had a rank's core.
};

/// A rank most of whose links are bad, or else one link.
struct Blame {
  Health health;
  std::vector<int> ranks;
  bool is_confirmed = false;
  std::vector<Pair> pairs = {};
  double share_of_usual = 0;  ///< Of the quickest pair's speed.
};

/// Pairs ranks in rounds, and says what is to blame. It starts nothing itself, so it is tested without ranks.
class LinkSearch {
 public:
  struct Rules {
    std::vector<int> hosts;  ///< Of each rank.
    /// Equal for pairs whose speeds compare.
    std::function<std::string(Pair)> kind;
    double slowdown = 0;  ///< From which a link is slow.
    bool all_pairs = false;
  };

  explicit LinkSearch(Rules rules);

  void leave_out(int rank) { is_usable_.at(rank) = false; }
  /// Empty once there is nothing more to learn.
  std::vector<Pair> next_round();
  void take(Pair pair, const PairOutcome& outcome);

  int rounds() const { return rounds_; }
  std::vector<Blame> blames() const;
  std::vector<TriagedLink> links() const;
  /// Those that were dead, and then worked.
  std::vector<Pair> revived() const;
  /// Whether some link has a like one to be set against.
  bool compares_speeds() const;

 private:
  struct Link {
    std::string kind;
    std::vector<PairOutcome> tries;
  };
  struct Reading {
    Health health;
    int bad_tries = 0;
    double bytes_per_second = 0;
    double share_of_usual = 1;
  };
  using Readings = std::map<Pair, Reading>;

  Readings read() const;
  Reading read(const Link& link, double usual) const;
  bool crosses(Pair pair) const { return rules_.hosts[pair.first] != rules_.hosts[pair.second]; }
  std::vector<Blame> blame_ranks(Health health, Readings& unexplained) const;
  static Blame blame_rank(Health health, int rank, const std::vector<Pair>& pairs, Readings& unexplained);
  std::vector<Pair> second_looks() const;

  Rules rules_;
  std::vector<std::vector<Pair>> survey_;
  std::vector<bool> is_usable_;
  std::map<Pair, Link> links_;
  size_t surveyed_ = 0;
  int rounds_ = 0;
  int looks_left_;
};

/// Few hosts without which nothing that is blamed is left. Of a link's two ends, one is enough.
std::vector<int> hosts_to_exclude(const std::vector<Blame>& blames, const std::vector<int>& hosts);

}  // namespace isograd
