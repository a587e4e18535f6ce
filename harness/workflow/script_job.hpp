#pragma once

#include "harness/judge/inquiry.hpp"
#include "harness/workflow/script.hpp"

namespace isograd {

/// A finding that is the fault of neither run, whatever its usual severity, such as an overflow in one process alone.
class NoVerdict : public FindingError {
 public:
  using FindingError::FindingError;
};

/// The runs of a user's script under the recorder. They all write to one trace, and leave their output beside it. A
/// run that does not end well throws FindingError.
class ScriptJob {
 public:
  /// The parallel run tells `result` what it sees of the script, such as its layout and precision.
  ScriptJob(Driver& driver, const Script& script, CaseResult& result);
  ScriptJob(const ScriptJob&) = delete;
  ScriptJob& operator=(const ScriptJob&) = delete;
  /// Puts back the files that the script has changed.
  ~ScriptJob();

  void run_parallel();
  void rerun(const judge::Reruns& reruns);

  const fs::path& trace() const { return trace_; }
  /// Warnings of the steps that were not recorded.
  std::vector<Finding> remarks() const;

  /// Whether the model drew random numbers in the parallel run.
  bool has_masks() const { return has_masks_; }
  /// Whether replay gave one process a larger batch than the script would have made.
  bool is_grown() const { return is_grown_; }

 private:
  fs::path journal() const { return driver_.scratch() / "journal"; }
  /// "between" runs, or after the "last".
  void restore_files(const char* when) const;
  void start_afresh() const;
  /// With no reruns, the parallel run.
  RankProgram program(const Strings& reruns, int steps) const;
  /// Returns what each rank said at its end.
  std::vector<Json> launch(const Strings& reruns, int steps);
  void write_header(const judge::Reruns& reruns) const;

  Driver& driver_;
  const Script& script_;
  CaseResult& result_;
  fs::path trace_;
  int steps_;  ///< That all runs have made.
  int skipped_ = 0;
  bool has_rerun_ = false;
  bool keeps_dropout_ = true;
  bool has_masks_ = false;
  bool is_grown_ = false;
  bool stands_in_ = false;   ///< The CPU does, for a GPU.
  bool wants_gpus_ = false;  ///< The script asked whether there are any, and then never called a model.
  bool claims_gpus_ = false;
  std::optional<ScriptCommand> first_rank_;
};

}  // namespace isograd
