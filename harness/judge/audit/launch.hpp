#pragma once

#include "harness/judge/audit/checks.hpp"
#include "harness/judge/audit/costs.hpp"
#include "harness/judge/audit/saves.hpp"

namespace isograd::judge::audit {

/// What outlasts a launch.
struct Job {
  Book book;
  Saves saves = {};
  Timeline timeline = {};
  int checked_steps = 0;
};

/// One start of a job's ranks. It holds their records of a step until all have passed it, and then judges that.
class Launch {
 public:
  /// `first_step` is on the job's timeline. `continues` says that it is meant to load an earlier save.
  Launch(const Sender& sender, int number, int first_step, bool continues, double now);

  bool has(const Sender& sender) const;
  bool has_room_for(const Sender& sender) const;
  void take(const Sender& sender, const Json& records, double now, Job& job);
  /// With `is_over`, it waits for no more records.
  void judge(double now, bool is_over, Job& job);

  int steps() const;
  int next_first_step() const { return first_step_ + steps(); }
  /// Whether some ranks' records go elsewhere.
  bool is_partial() const { return std::ssize(ranks_) < first_.world_size; }
  void describe(CaseResult& result, AuditResult& audit) const;

 private:
  struct Rank {
    std::string process;
    int progress = 0;  ///< It has sent all that it has of earlier steps.
    int64_t next_number = 0;
    double heard_at = 0;
    bool has_ended = false;
    bool has_lost_records = false;
    std::map<std::string, EpochRecord> epochs = {};
  };
  struct Pending {
    double since = 0;
    Records checks = {};
    States saves = {};
    States loads = {};
    std::vector<std::pair<int, EpochRecord>> epochs = {};  ///< With their ranks.
  };

  void take_record(const Sender& sender, const Json& record, double now, Job& job);
  void take_epoch(int rank, const EpochRecord& epoch, Book& book);
  std::vector<int> idle_ranks(double now, bool is_over) const;
  void judge_states(int step, const Pending& pending, Job& job);
  void judge_step(int index, const Records& records, size_t training, Job& job);
  void note_gaps(Book& book) const;

  Sender first_;
  std::string context_;
  int first_step_;
  bool continues_;
  double started_;
  std::optional<double> trains_since_;
  std::optional<int> lost_since_;  ///< The step at which records were lost, until a later one is checked on all ranks.
  std::map<int, Rank> ranks_;
  std::map<int, Pending> pending_;
  Layout layout_;
  Recollection past_;
  Costs costs_;
  std::optional<StepRecord> facts_;  ///< The first rank's latest.
  std::optional<double> samples_;
  std::vector<int64_t> opening_;
  std::optional<int64_t> order_;
  std::optional<Save> resumed_;
};

}  // namespace isograd::judge::audit
