#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/support/fields.hpp"
#include "reports/bench_result.hpp"

// What a run found. report.schema.json and docs/report.md describe the same.

namespace isograd {

constexpr int report_schema_version = 1;

enum class Status { Pass, Fail, Error, Unsupported };
NLOHMANN_JSON_SERIALIZE_ENUM(Status, {{Status::Error, "error"},
                                      {Status::Pass, "pass"},
                                      {Status::Fail, "fail"},
                                      {Status::Unsupported, "unsupported"}})

enum class CheckStatus { NotRun, Pass, Warn, Fail };
NLOHMANN_JSON_SERIALIZE_ENUM(CheckStatus, {{CheckStatus::NotRun, "not_run"},
                                           {CheckStatus::Pass, "pass"},
                                           {CheckStatus::Warn, "warn"},
                                           {CheckStatus::Fail, "fail"}})

/// For each figure beside it that is null, the reason.
using Unmeasured = std::map<std::string, std::string>;

struct Check {
  std::string name;
  CheckStatus status = CheckStatus::NotRun;
  std::optional<double> tolerance_used = {};  ///< The worst share; 1 is the limit.
  std::optional<std::string> tensor = {};
  std::optional<int> step = {};
  std::string note = {};

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("name", self.name);
    field("status", self.status);
    field("tolerance_used", self.tolerance_used);
    field("tensor", self.tensor);
    field("step", self.step);
    field("note", self.note);
  }
};

struct Finding {
  std::string code;
  std::string message;
  std::vector<int> ranks = {};
  std::vector<std::string> tensors = {};
  std::optional<int> step = {};
  std::string details = {};  ///< Lines to show as they are, such as the end of a rank's output.
  bool warning = false;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("code", self.code);
    field("message", self.message);
    field("ranks", self.ranks);
    field("tensors", self.tensors);
    field("step", self.step);
    field("details", self.details);
    field("warning", self.warning);
  }
};

struct StepSeconds {
  double median = 0;
  std::optional<double> spread;  ///< Interquartile range over median. One sample has none.
  int samples = 0;
  std::optional<std::vector<double>> interval = {};  ///< 95%, of the median. It takes several rounds.
  std::vector<double> round_medians = {};

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("median", self.median);
    field("spread", self.spread);
    field("samples", self.samples);
    field("interval", self.interval);
    field("round_medians", self.round_medians, may_be_absent);
  }
};

struct Metrics {
  std::optional<double> tokens_per_second = {};
  std::optional<StepSeconds> step_seconds = {};
  std::optional<int64_t> peak_memory_bytes = {};  ///< Of the fullest rank.
  std::optional<double> device_utilisation = {};  ///< The mean over ranks.
  std::optional<double> mfu = {};
  std::optional<double> energy_joules = {};  ///< Of one step.
  std::optional<double> joules_per_token = {};
  std::optional<double> bubble_share = {};
  std::optional<double> scaling_efficiency = {};
  std::optional<double> share_of_limit = {};
  std::optional<double> gradient_error = {};  ///< The largest relative L2 error of any tensor at any step.
  Unmeasured unmeasured = {};

  /// Gives this reason to every figure that has neither a value nor a reason.
  void explain_gaps(const std::string& reason);

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("tokens_per_second", self.tokens_per_second);
    field("step_seconds", self.step_seconds);
    field("peak_memory_bytes", self.peak_memory_bytes);
    field("device_utilisation", self.device_utilisation);
    field("mfu", self.mfu);
    field("energy_joules", self.energy_joules);
    field("joules_per_token", self.joules_per_token);
    field("bubble_share", self.bubble_share);
    field("scaling_efficiency", self.scaling_efficiency);
    field("share_of_limit", self.share_of_limit);
    field("gradient_error", self.gradient_error);
    field("unmeasured", self.unmeasured);
  }
};

struct PlannedRank {
  int64_t peak_memory_bytes = 0;
  int64_t parameter_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;
  double bytes_sent = 0;
  double flops = 0;
  double bubble_share = 0;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("peak_memory_bytes", self.peak_memory_bytes);
    field("parameter_bytes", self.parameter_bytes);
    field("gradient_bytes", self.gradient_bytes);
    field("optimizer_bytes", self.optimizer_bytes);
    field("bytes_sent", self.bytes_sent);
    field("flops", self.flops, may_be_absent);
    field("bubble_share", self.bubble_share, may_be_absent);
  }
};

/// Counts and times are for one step. Shares are of the slowest rank's step.
struct RankResult {
  int rank = 0;
  std::string host;
  std::string device;
  std::optional<std::string> device_uuid;
  int64_t tokens = 0;
  std::optional<double> compute_seconds;
  std::optional<double> wait_seconds;
  std::optional<double> bubble_seconds;   ///< The part of the wait that is a pipeline's.
  std::optional<double> exposed_seconds;  ///< The rest of it.
  std::optional<double> compute_share;
  std::optional<double> wait_share;
  std::optional<double> device_utilisation;
  std::optional<double> device_memory_bytes;
  std::optional<double> power_watts;
  std::optional<double> power_limit_watts;
  std::optional<double> throttled_share;
  std::optional<int64_t> peak_memory_bytes;
  std::optional<int64_t> resting_memory_bytes;
  std::optional<int64_t> reserved_memory_bytes;
  std::optional<int64_t> parameter_bytes;
  std::optional<int64_t> gradient_bytes;
  std::optional<int64_t> optimizer_bytes;
  std::optional<double> bytes_sent;
  std::map<std::string, std::vector<int>> groups;
  std::optional<PlannedRank> planned;
  Unmeasured unmeasured;

  void explain_gaps(const std::string& reason);

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("rank", self.rank);
    field("host", self.host);
    field("device", self.device);
    field("device_uuid", self.device_uuid);
    field("tokens", self.tokens);
    field("compute_seconds", self.compute_seconds);
    field("wait_seconds", self.wait_seconds);
    field("bubble_seconds", self.bubble_seconds);
    field("exposed_seconds", self.exposed_seconds);
    field("compute_share", self.compute_share);
    field("wait_share", self.wait_share);
    field("device_utilisation", self.device_utilisation);
    field("device_memory_bytes", self.device_memory_bytes);
    field("power_watts", self.power_watts);
    field("power_limit_watts", self.power_limit_watts);
    field("throttled_share", self.throttled_share);
    field("peak_memory_bytes", self.peak_memory_bytes);
    field("resting_memory_bytes", self.resting_memory_bytes);
    field("reserved_memory_bytes", self.reserved_memory_bytes);
    field("parameter_bytes", self.parameter_bytes);
    field("gradient_bytes", self.gradient_bytes);
    field("optimizer_bytes", self.optimizer_bytes);
    field("bytes_sent", self.bytes_sent);
    field("groups", self.groups);
    field("planned", self.planned);
    field("unmeasured", self.unmeasured);
  }
};

struct CurvePoint {
  int step = 0;
  double loss = 0;
  double reference_loss = 0;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("step", self.step);
    field("loss", self.loss);
    field("reference_loss", self.reference_loss);
  }
};

/// One gradient's distance from the oracle, at each judged step.
struct TensorErrors {
  std::string name;
  std::vector<double> relative_error = {};
  std::vector<double> tolerance_used = {};
  bool judged = true;  ///< False if its tolerance was ever over half its size.

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("name", self.name);
    field("relative_error", self.relative_error);
    field("tolerance_used", self.tolerance_used);
    field("judged", self.judged);
  }
};

/// What the judge, or the supervisor in its place, says of one case.
struct Verdict {
  Status status = Status::Error;
  std::vector<Finding> findings;
  std::vector<Check> checks;
  Metrics metrics;
  std::vector<RankResult> ranks;
  std::vector<CurvePoint> curve;
  std::vector<TensorErrors> gradients;

  /// For a case that ended before it could be judged.
  static Verdict without_evidence(Status status, Finding finding);
  /// The first finding that is not a warning, or null.
  const Finding* cause() const;

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("status", self.status);
    field("findings", self.findings);
    field("checks", self.checks);
    field("metrics", self.metrics);
    field("ranks", self.ranks);
    field("curve", self.curve);
    field("gradients", self.gradients);
  }
};

struct CaseResult {
  std::string id;
  std::string engine;
  std::string model;
  std::string layout;
  std::string precision;
  int world_size = 0;
  Status expected = Status::Pass;
  std::vector<std::string> expected_findings;
  std::string expected_reason;
  bool as_expected = false;
  std::string reproduce;
  std::string workload;
  std::string device;
  std::string backend;
  std::vector<std::string> transports;  ///< NCCL's, in this case's launch so far.
  bool oversubscribed = false;          ///< Ranks shared cores or GPUs, so times compare with nothing.
  double seconds = 0;                   ///< Running and judging, without the launch.
  std::optional<std::string> folder;    ///< Where the trace and logs are kept, from the report's folder.
  Json config;
  Verdict verdict;
  std::optional<BenchResult> bench;

  /// Takes the verdict, and compares it with the expectation.
  void conclude(Verdict reached);

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("id", self.id);
    field("engine", self.engine);
    field("model", self.model);
    field("layout", self.layout);
    field("precision", self.precision);
    field("world_size", self.world_size);
    field("expected", self.expected);
    field("expected_findings", self.expected_findings);
    field("expected_reason", self.expected_reason);
    field("as_expected", self.as_expected);
    field("reproduce", self.reproduce);
    field("workload", self.workload);
    field("device", self.device);
    field("backend", self.backend);
    field("transports", self.transports, may_be_absent);
    field("oversubscribed", self.oversubscribed);
    field("seconds", self.seconds);
    field("folder", self.folder);
    field("config", self.config);
    Verdict::fields(self.verdict, field);
    field("bench", self.bench);
  }
};

inline BenchResult& bench_of(CaseResult& result) { return result.bench ? *result.bench : result.bench.emplace(); }

enum class ExitStatus { AsExpected = 0, Failed = 1, BadUsage = 2, NoVerdict = 3 };

struct Summary {
  int selected = 0;
  int finished = 0;
  int pass = 0;
  int fail = 0;
  int error = 0;
  int unsupported = 0;
  int unexpected = 0;
  std::optional<std::string> stopped;  ///< Why the run ended early.
  double seconds = 0;
  ExitStatus exit_status = ExitStatus::NoVerdict;

  static Summary of(const std::vector<const CaseResult*>& cases, int selected);

  template <class Self, class Field>
  static void fields(Self& self, Field& field) {
    field("selected", self.selected);
    field("finished", self.finished);
    field("pass", self.pass);
    field("fail", self.fail);
    field("error", self.error);
    field("unsupported", self.unsupported);
    field("unexpected", self.unexpected);
    field("stopped", self.stopped);
    field("seconds", self.seconds);
    field("exit_status", self.exit_status);
  }
};

std::string status_name(Status status);

}  // namespace isograd
