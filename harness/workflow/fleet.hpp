#pragma once

#include "harness/launch/survey.hpp"
#include "harness/protocol/triage.hpp"
#include "harness/workflow/driver.hpp"

namespace isograd {

/// The hosts of a triage, with those that cannot be reached.
struct Cluster {
  /// `world` is 0 for a rank on each GPU, or else on each host. Throws as survey() does, unless only some hosts fail.
  Cluster(const Request& request, int world, double patience);

  /// Looks again for hosts that cannot be reached, and says whether there are new ones.
  bool find_lost_hosts();
  bool is_reachable(int rank) const { return !unreachable.contains(names[host_of[rank]]); }
  /// Of a rank that can be reached.
  const Host& host(int rank) const;
  int local_rank(int rank) const;

  Needs needs;
  std::map<std::string, Finding> unreachable;
  Machine machine;           ///< Without those.
  Strings names;             ///< As the launcher knows them.
  std::vector<int> host_of;  ///< For each rank.

 private:
  Machine reach(const Programs& programs);
  void fix_slots();
};

/// Ranks that follow orders. Once one hangs or dies, all are started again.
class Fleet {
 public:
  struct Answer {
    std::optional<Json> said;
    std::string trouble = {};  ///< Or else why not, as in "rank 3 ...".
    std::string output = {};
  };

  Fleet(Driver& driver, Cluster& cluster, TriageJob job, double timeout);
  Fleet(const Fleet&) = delete;
  Fleet& operator=(const Fleet&) = delete;

  /// An answer for each rank of the order whose host can still be reached, and for a pair whose two can.
  std::map<int, Answer> give(Order order);
  /// Lets the ranks leave by themselves.
  void dismiss();

 private:
  /// Returns what lost the job.
  std::optional<Finding> send(const Order& order, std::map<int, Answer>& answers);
  void explain(const Finding& trouble, const Order& order, bool was_given, std::map<int, Answer>& answers);
  void start();

  Driver& driver_;
  Cluster& cluster_;
  TriageJob job_;
  double timeout_;
  std::optional<Launch> ranks_;
  int orders_ = 0;
  bool is_connected_ = false;
  int riddles_ = 0;  ///< Lost jobs in a row for which no rank or host is to blame.
};

}  // namespace isograd
