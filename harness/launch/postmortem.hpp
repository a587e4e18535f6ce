#pragma once

#include "harness/protocol/flight_record.hpp"
#include "reports/model/result.hpp"

namespace isograd {

/// A rank as the supervisor last saw it.
struct RankState {
  std::optional<FlightRecord> record;
  bool stopped = false;   ///< By a signal or a debugger.
  std::string output;     ///< Its last lines.
  std::string host = {};  ///< Empty in a launch on this host alone.
  bool silent = false;    ///< Its keeper is no longer heard.
};

using RankStates = std::vector<RankState>;

/// Ranks that made different calls at the same place in a group. That is the cause, if the job then hangs or crashes.
std::optional<Finding> find_mismatch(const RankStates& ranks);
/// The rank that died first, if any has.
std::optional<Finding> find_crash(const RankStates& ranks);
/// Who waits in what, and who never arrived.
Finding explain_hang(const RankStates& ranks, double seconds, bool is_script = false);

}  // namespace isograd
