#pragma once

#include "harness/judge/reference/script/record.hpp"
#include "harness/judge/tolerance.hpp"

namespace isograd::judge::script {

/// The ranks' records as one. Passes and outputs count once where ranks share their samples.
Record joined(const std::vector<Record>& records);

/// One step of one run of the script.
struct RunStep {
  RunStep(const fs::path& trace, int step, int ranks);

  /// In the order in which the ranks list them.
  Names names(const char* kind) const;
  bool has(const char* kind, const std::string& name) const { return pieces.entries().contains(piece_key(kind, name)); }
  /// In fp64. Zero where this run has no such tensor: to an optimizer, no gradient is the nearest thing to that.
  at::Tensor tensor(const char* kind, const std::string& name) const;
  /// A span of it, flattened.
  at::Tensor read(const char* kind, const std::string& name, Range span) const;
  /// From whichever kind the run has.
  const Shape& shape(const std::string& name) const;

  /// Each part's summary of a tensor. Empty if the run has its values, or nothing of it.
  template <class Summary>
  std::vector<Summary> summaries(const char* kind, const std::string& name) const {
    std::vector<Summary> all;
    if (!has(kind, name)) return all;
    for (const trace::Part& part : pieces.entries().at(piece_key(kind, name)).parts) {
      try {
        if (const std::optional<Json>& summary = part.holders.front().summary) all.push_back(decode<Summary>(*summary));
      } catch (const Json::exception& error) {
        throw trace::Damaged("the summary of {} is malformed: {}", printable(name), printable(error.what()));
      }
    }
    return all;
  }

  trace::PieceReader pieces;
  std::vector<Record> records;  ///< By rank. A reference run's are joined into one.
};

/// The gradients of one-process runs. The first is the oracle, and the others are reruns.
void read_gradients(const std::vector<const RunStep*>& runs, const Names& names, const Visit& visit);

/// The parallel run's trace, which holds the one-process runs' traces.
struct Script {
  Script(fs::path folder, trace::Header header);

  RunStep parallel(int step) const { return {folder, step, run.world_size}; }
  /// A reference run, as if one process had done all its work.
  RunStep alone(const std::string& rerun, int step) const;
  bool has_rerun(const std::string& rerun, int step) const;
  bool accepts(const FindingCode& code) const { return contains(run.accept, code.text()); }
  bool imitates(const FindingCode& code) const { return contains(run.as_split, code.text()); }
  /// Of the coarsest arithmetic that the script uses.
  double working_eps() const;

  fs::path folder;
  trace::Header header;
  Run run;
};

/// One step of the parallel run, beside the one-process runs that started from its parameters.
struct Step {
  Step(const Script& script, int index);

  const Script& script;
  int index;
  RunStep parallel;
  RunStep plain;
  std::vector<RunStep> nudged;
  /// For each rank, the first rank that is meant to read the same samples, and does.
  std::vector<int> readers;
  /// For each rank, a number from 0 that it shares with the ranks that hold the same parameters.
  std::vector<int> stages;

  Partitioning partitioning() const;
  /// Whether a rank of the parallel run, or the one-process run, says so.
  bool any(bool Record::* fact) const;
};

}  // namespace isograd::judge::script
