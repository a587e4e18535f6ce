#pragma once

#include <functional>

#include "harness/launch/launch.hpp"

namespace isograd {

struct ScriptCommand {
  std::string script;
  bool is_module = false;
  std::vector<std::string> arguments = {};
};

struct VerifyOptions {
  ScriptCommand parallel;
  ScriptCommand alone;
  int world_size = 0;
  int steps = 0;
  double timeout = 0;
  std::string precision;  ///< Empty for the coarsest that the parallel run is seen to use.
  std::vector<std::string> accept;
  bool share_devices = false;
  std::function<void(const std::string&)> on_stage;
};

/// Runs a user's script on several processes and on one, and has the judge compare them.
class Verifier {
 public:
  Verifier(const Programs& programs, const Machine& machine, VerifyOptions options, const fs::path& trace);

  /// Fills in the verdict and what was seen of the script. The trace and the script's output stay in the folder.
  void run(CaseResult& result);

 private:
  /// What each rank said at its end. Throws Stopped.
  std::vector<Json> launch(const std::vector<std::string>& reruns, int steps);
  Verdict reach_verdict(CaseResult& result);
  void write_header(const CaseResult& result, int steps, const std::string& nudge_as) const;

  const Programs& programs_;
  const Machine& machine_;
  VerifyOptions options_;
  fs::path trace_;
  ScratchFolder scratch_;
  std::vector<std::string> transports_;
};

}  // namespace isograd
