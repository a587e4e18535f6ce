#pragma once

#include "harness/workflow/driver.hpp"

namespace isograd {

struct EngineCase {
  Case c;
  fs::path trace;
  Mode mode = Mode::TraceAndTime;
};

struct EngineOutcome {
  CaseEnding ending;
  std::optional<Finding> trouble;  ///< Why the case did not run to its end.
  Strings transports = {};
};

/// Each gets a case's index.
struct EngineListener {
  /// A timed pass has its telemetry by then, and a lost job has its logs in the case's folder.
  std::function<void(size_t, const EngineOutcome&)> on_end;
  /// With nothing as a case starts, and then every few seconds with what its ranks are doing.
  std::function<void(size_t, const std::string&)> on_progress = [](size_t, const std::string&) {};
};

/// Equal for cases that can share a launch.
using LaunchKind = std::tuple<std::string, int, int, bool>;
LaunchKind launch_kind(const Case& c);

/// Runs cases of one kind in one launch. After a crash or a hang, a new launch takes the rest.
void run_on_engine(Driver& driver, const Placement& placement, std::span<const EngineCase> cases,
                   const EngineListener& listener);

}  // namespace isograd
