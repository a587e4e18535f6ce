#pragma once

#include "harness/workflow/driver.hpp"

namespace isograd {

/// A suite, with the machine that it runs on and each case's devices there.
struct PlacedSuite {
  /// On the hosts that are asked for. Throws UsageError if the devices asked for are not there.
  PlacedSuite(const Suite& suite, const Request& request);
  PlacedSuite(const Suite& suite, const Request& request, Machine machine);

  int widest() const;
  /// For the report.
  std::string backends() const;
  /// Says where the cases will run.
  void announce() const;
  /// A case's result with no verdict yet. `command` is the one that would reproduce it.
  CaseResult describe(size_t index, const std::string& command) const;

  const Suite& suite;
  const Request& request;
  Machine machine;
  std::vector<Placement> placements;
};

/// What a result says of the case itself.
CaseResult describe_case(const Case& c);

}  // namespace isograd
