#pragma once

#include "harness/bench/round.hpp"
#include "harness/judge/inquiry.hpp"
#include "harness/workflow/driver.hpp"
#include "harness/workflow/script_endings.hpp"

namespace isograd {

/// The runs of a user's script under the recorder. They all write to one trace, and leave their output beside it. A
/// run that does not end well throws FindingError.
class ScriptJob {
 public:
  using Say = std::function<void(const std::string&)>;

  /// The parallel run tells `result` what it sees of the script, such as its layout and precision.
  ScriptJob(Driver& driver, const Script& script, CaseResult& result, fs::path trace, Say say);
  ScriptJob(const ScriptJob&) = delete;
  ScriptJob& operator=(const ScriptJob&) = delete;
  /// Puts back the files that the script has changed.
  ~ScriptJob();

  void run_parallel();
  void rerun(const judge::Reruns& reruns);
  /// The parallel run with nothing recorded, for so many timed steps.
  Round time(int steps);

  const fs::path& trace() const { return trace_; }
  /// Warnings of what was not judged.
  std::vector<Finding> remarks() const;
  const judge::Seen& seen() const { return seen_; }

 private:
  fs::path journal() const { return driver_.scratch() / "journal"; }
  /// "between" runs, or after the "last".
  void restore_files(const char* when) const;
  void start_afresh() const;
  /// With no reruns, the parallel run.
  RankProgram program(const Strings& reruns, int steps) const;
  /// These return what each rank said at the end of the recording.
  std::vector<Json> launch_parallel();
  std::vector<Json> launch_reference(const Strings& reruns, int steps);
  /// Whether a script that was told of no GPU may train in parallel if it is told of some.
  bool claim_gpus();
  /// Whether a script that does not start on one process can be tried on more.
  bool widen_reference(const Finding& trouble);
  void write_header(const judge::Reruns& reruns) const;

  Driver& driver_;
  const Script& script_;
  CaseResult& result_;
  fs::path trace_;
  Say say_;
  int steps_;  ///< That all runs have made, of those to be judged.
  int timed_steps_ = 3;
  int reference_ranks_;
  std::string recorder_;  ///< A Python module. The parallel run finds out which framework's it must be.
  int skipped_ = 0;
  bool has_rerun_ = false;
  Strings without_;
  judge::Seen seen_;
  bool stands_in_ = false;   ///< The CPU does, for a GPU.
  bool wants_gpus_ = false;  ///< The script asked whether there are any.
  bool claims_gpus_ = false;
  bool has_trained_ = false;
  std::optional<Finding> late_trouble_;  ///< After the judged steps.
  std::optional<ScriptCommand> first_rank_;
};

}  // namespace isograd
