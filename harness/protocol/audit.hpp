#pragma once

#include "harness/support/fields.hpp"

// The folder through which an audit's ranks, its judge and isograd talk. Each rank adds files of records, *.json, which
// the judge removes.

namespace isograd {

constexpr const char* audit_variable = "ISOGRAD_AUDIT";
/// Beside report.json, for `--resumes` and `isograd report`.
constexpr const char* audit_state_file = "audit.state";
constexpr const char* audit_state_format = "isograd-audit-state";
constexpr std::array launcher_variables = {"SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SSH_CONNECTION",
                                           "TORCHELASTIC_RUN_ID"};

struct AuditSettings {
  double overhead = 0;
  Strings accept;
  std::string state;    ///< Where the judge writes its state.
  std::string resumes;  ///< That of an earlier audit, or empty.
  /// isograd's own `launcher_variables`. A rank that has others was started by a launcher inside the command.
  std::map<std::string, std::string> launchers = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(overhead, accept, state, resumes, launchers); }
};

struct AuditFolder {
  fs::path path;

  fs::path settings() const { return path / "settings"; }
  /// A rank's flight record, while it stands still or once it has failed.
  fs::path still(int rank) const { return path / fmt::format("still-{}.record", rank); }
  fs::path last_words(int rank) const { return path / fmt::format("still-{}.log", rank); }
};

}  // namespace isograd
