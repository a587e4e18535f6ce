#pragma once

#include <set>

#include "harness/judge/audit/records.hpp"

namespace isograd::judge::audit {

using Records = std::map<int, StepRecord>;  ///< By rank.

struct Held {
  int rank;
  const Piece* piece;
  const StepRecord* record;
};

/// The ranks that hold the same elements.
struct Copies {
  std::vector<Held> holders;
  std::string key;
};

/// A parameter, over all ranks.
struct Spread {
  std::string name;
  std::vector<Copies> parts;
  std::vector<std::pair<int, const Source*>> sources;  ///< With their ranks.
  bool starts_apart = false;  ///< Ranks have equal gradients for it, and never had equal values.
};

/// Works out from a launch's own records which ranks hold copies, which hold shards, and which are other stages.
///
/// A name and a place in the whole tensor say it where a wrapper has done the cutting. Where the script has, ranks give
/// one name to different things. Those differ in their values from the start.
class Layout {
 public:
  /// What has not been seen before is sorted only if `may_learn` says that no rank is missing.
  std::vector<Spread> spread(const Records& records, bool may_learn);

  /// The rank's place among those that send to each other between calls of the model.
  int stage_of(int rank) const { return stages_.contains(rank) ? stages_.at(rank) : 0; }
  int stages() const;
  /// Ranks have given one name to different things.
  bool is_cut_by_hand() const { return is_cut_by_hand_; }

 private:
  using Identity = std::pair<std::string, int>;  ///< A name, and its stage.

  Identity identify(const std::string& name, int rank) const;
  void find_stages(const Records& records);
  void find_ties(const Records& records);
  void learn(const std::map<std::string, std::vector<Held>>& places);
  std::map<int, std::vector<Held>> copies_at(const std::string& place, const std::vector<Held>& holders) const;

  bool has_learnt_ = false;
  bool is_cut_by_hand_ = false;
  std::map<int, int> stages_;
  std::map<Identity, Identity> ties_;
  /// For each place that several ranks hold, their sets of copies by rank. Empty if all are copies.
  std::map<std::string, std::map<int, int>> sets_;
  std::set<std::string> apart_;
};

/// But for the rounding of the sums themselves.
bool are_equal(const Sums& a, const Sums& b);

}  // namespace isograd::judge::audit
