#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/support/fields.hpp"
#include "reports/model/audit_result.hpp"
#include "reports/model/bench_result.hpp"
#include "reports/model/findings.hpp"
#include "reports/model/shrink_result.hpp"
#include "reports/model/triage_result.hpp"
#include "reports/model/tune_result.hpp"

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

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, status, tolerance_used, tensor, step, note); }
};

struct StepSeconds {
  double median = 0;
  std::optional<double> spread;  ///< Interquartile range over median. One sample has none.
  int samples = 0;
  std::optional<std::vector<double>> interval = {};  ///< 95%, of the median. It takes several rounds.
  std::vector<double> round_medians = {};

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(median, spread, samples, interval);
    ISOGRAD_OPTIONAL_FIELDS(round_medians);
  }
};

struct Metrics {
  std::optional<double> tokens_per_second = {};
  std::optional<double> samples_per_step = {};  ///< Of a script. Its tokens are samples.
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

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(tokens_per_second, samples_per_step, step_seconds, peak_memory_bytes, device_utilisation, mfu,
                   energy_joules, joules_per_token, bubble_share, scaling_efficiency, share_of_limit, gradient_error,
                   unmeasured);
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

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(peak_memory_bytes, parameter_bytes, gradient_bytes, optimizer_bytes, bytes_sent);
    ISOGRAD_OPTIONAL_FIELDS(flops, bubble_share);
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

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(rank, host, device, device_uuid, tokens, compute_seconds, wait_seconds, bubble_seconds,
                   exposed_seconds, compute_share, wait_share, device_utilisation, device_memory_bytes, power_watts,
                   power_limit_watts, throttled_share, peak_memory_bytes, resting_memory_bytes, reserved_memory_bytes,
                   parameter_bytes, gradient_bytes, optimizer_bytes, bytes_sent, groups, planned, unmeasured);
  }
};

struct CurvePoint {
  int step = 0;
  double loss = 0;
  double reference_loss = 0;

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(step, loss, reference_loss); }
};

/// One gradient's distance from the oracle, at each judged step.
struct TensorErrors {
  std::string name;
  std::vector<double> relative_error = {};
  std::vector<double> tolerance_used = {};
  bool judged = true;  ///< False if its tolerance was ever over half its size.

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(name, relative_error, tolerance_used, judged); }
};

/// How many tokens each of a layer's experts got in a judged step, on average.
struct ExpertLoad {
  std::string layer;
  std::vector<double> tokens = {};

  static void fields(auto& self, auto& field) { ISOGRAD_FIELDS(layer, tokens); }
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
  std::vector<ExpertLoad> experts;

  /// For a case that ended before it could be judged.
  static Verdict without_evidence(Finding finding);
  /// Makes this finding the cause, and takes the status that its severity gives.
  void overrule(Finding finding);
  /// It becomes the cause only if it is graver than what there is.
  void add(Finding finding);
  bool is_caused_by(Code code) const { return cause() != nullptr && cause()->code == code; }
  /// The finding with this code, or null.
  const Finding* find(const FindingCode& code) const;
  /// The first finding that is not a warning, or null.
  const Finding* cause() const;

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(status, findings, checks, metrics, ranks, curve, gradients);
    ISOGRAD_OPTIONAL_FIELDS(experts);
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
  Strings expected_findings;
  std::string expected_reason;
  bool as_expected = false;
  std::string reproduce;
  std::string workload;
  std::string device;
  std::string backend;
  Strings transports;                 ///< NCCL's, in this case's launch so far.
  bool oversubscribed = false;        ///< Ranks shared cores or GPUs, so times compare with nothing.
  double seconds = 0;                 ///< Running and judging, without the launch.
  std::optional<std::string> folder;  ///< Where the trace and logs are kept, from the report's folder.
  Json config;
  Verdict verdict;
  std::optional<BenchResult> bench;
  std::optional<AuditResult> audit;
  std::optional<ShrinkResult> shrink;
  std::optional<TriageResult> triage;
  std::optional<TuneResult> tune;

  /// Takes the verdict, and compares it with the expectation.
  void conclude(Verdict reached);

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(id, engine, model, layout, precision, world_size, expected, expected_findings, expected_reason,
                   as_expected, reproduce, workload, device, backend);
    ISOGRAD_OPTIONAL_FIELDS(transports);
    ISOGRAD_FIELDS(oversubscribed, seconds, folder, config);
    Verdict::fields(self.verdict, field);
    ISOGRAD_FIELDS(bench, audit, shrink, triage, tune);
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
  std::optional<double> load;  ///< The share of the ranks' cores that other work took, in the worst launch.

  static Summary of(const std::vector<const CaseResult*>& cases, int selected);
  /// Says why the run is not whole, which is never as expected.
  void stop(std::string why);
  /// Whether so much other work ran that its times say nothing.
  bool is_loaded() const { return load > 0.1; }

  static void fields(auto& self, auto& field) {
    ISOGRAD_FIELDS(selected, finished, pass, fail, error, unsupported, unexpected, stopped, seconds, exit_status, load);
  }
};

std::string status_name(Status status);
/// "pass", "FAIL", "fail (expected)", ...: capitals for what was not expected.
std::string outcome_text(const CaseResult& result);

}  // namespace isograd
