#include "reports/compare/night.hpp"

#include <cmath>
#include <set>

#include "harness/support/hash.hpp"

namespace isograd {
namespace {

/// A collective goes by its axis only where there are several, so that it has one name under ddp and fsdp.
std::vector<Bandwidth> bandwidths_of(const std::vector<CollectiveResult>& rows) {
  std::vector<Bandwidth> named;
  for (const CollectiveResult& row : rows) {
    if (!(row.bus_bytes_per_second > 0)) continue;
    named.push_back({fmt::format("{} of {}{}", row.operation, format_bytes(static_cast<double>(row.bytes)),
                                 rows.front().axis == rows.back().axis ? "" : " along " + row.axis),
                     row.bytes, row.bus_bytes_per_second});
  }
  return named;
}

Observed observe(const CaseResult& result) {
  const Metrics& metrics = result.verdict.metrics;
  const Finding* cause = result.verdict.cause();
  Observed c{result.id,
             {outcome_text(result), result.workload, result.oversubscribed},
             cause == nullptr ? "" : cause->code.text(),
             result.as_expected,
             result.device != "cpu",
             result.bench.has_value(),
             timing_noise(metrics.step_seconds.value_or(StepSeconds{}), result.oversubscribed),
             result.seconds};
  c.figures.counts_samples = metrics.samples_per_step.has_value();
  // How fast a wrong result came is of no interest.
  if (result.verdict.status != Status::Pass) return c;
  const auto positive = [](std::optional<double> figure) { return figure > 0 ? figure : std::nullopt; };
  c.figures.tokens_per_second = positive(metrics.tokens_per_second);
  c.figures.peak_memory_bytes = positive(static_cast<double>(metrics.peak_memory_bytes.value_or(0)));
  c.figures.device_utilisation = metrics.device_utilisation;
  c.figures.joules_per_token = positive(metrics.joules_per_token);
  if (result.bench) c.bandwidths = bandwidths_of(result.bench->collectives);
  return c;
}

/// A tool that saves JSON again may keep fewer digits.
bool are_alike(std::optional<double> a, std::optional<double> b) {
  return a && b ? std::abs(*a - *b) <= 1e-6 * std::abs(*a) : a == b;
}

bool is_same_measurement(const Observed& a, const Observed& b, bool has_all) {
  const auto same_gauge = [&](const Gauge& gauge) {
    return gauge.figure == nullptr || are_alike(a.figures.*gauge.figure, b.figures.*gauge.figure);
  };
  const auto same_bandwidth = [](const auto& x, const auto& y) {
    return are_alike(x.bytes_per_second, y.bytes_per_second);
  };
  return a.figures.result == b.figures.result && a.figures.workload == b.figures.workload &&
         a.figures.oversubscribed == b.figures.oversubscribed && std::ranges::all_of(gauges, same_gauge) &&
         (!has_all || (a.cause == b.cause && are_alike(a.seconds, b.seconds) &&
                       std::ranges::equal(a.bandwidths, b.bandwidths, same_bandwidth)));
}

}  // namespace

const Gauge& gauge_of(std::string_view figure) {
  return *std::ranges::find(gauges.begin(), gauges.end() - 1, figure, &Gauge::name);
}

Night Night::of(const Report& report) {
  Night night;
  static_cast<RunHead&>(night) = static_cast<const RunHead&>(report);
  night.cases.reserve(report.cases.size());
  for (const CaseResult& result : report.cases) night.cases.push_back(observe(result));
  // Load spoils nothing but times.
  if (std::ranges::none_of(night.cases, [](const Observed& c) { return c.figures.tokens_per_second.has_value(); }))
    night.summary.load.reset();
  return night;
}

std::vector<Night> Night::of(const Comparison& comparison, const fs::path& path) {
  std::vector<Night> nights;
  for (size_t index = 0; index < comparison.runs.size(); ++index) {
    const ComparedRun& run = comparison.runs[index];
    if (!run.in_baseline && index + 1 < comparison.runs.size()) continue;
    Night& night = nights.emplace_back();
    night.started = run.started;
    night.time = seconds_of(run.started);
    night.suite = run.suite;
    night.summary = run.summary;
    night.source = fmt::format("run {} of {}", run.label, path.string());
    for (const ComparedCase& c : comparison.cases) {
      const std::optional<Figures>& figures = c.runs[index];
      if (!figures || figures->id) continue;
      // What was not expected is in capitals.
      night.cases.push_back({c.id, *figures, {}, lower(figures->result) == figures->result});
    }
  }
  return nights;
}

void Night::derive() {
  time = seconds_of(started);
  hardware = hash_name(hash_text(hardware_of(*this))).substr(0, 8);
  capacity = Capacity::of(*this);
  facts = environment_facts(*this, std::ranges::any_of(cases, &Observed::benched));
  environment = {};
}

std::vector<Measure> Night::measures(const Observed& c) const {
  std::vector<Measure> all;
  const auto add = [&](std::string_view figure, double value, Reading reading) {
    const bool is_timed = gauge_of(figure).is_timed;
    if (is_timed && summary.is_loaded()) return;
    if (!is_timed) reading = {};
    reading.value = std::log(value);
    reading.time = time;
    all.push_back(
        {std::string(figure), {hardware, c.on_gpus, is_timed && c.figures.oversubscribed, c.benched}, reading});
  };
  for (const Gauge& gauge : gauges) {
    if (gauge.figure == nullptr) continue;
    if (const std::optional<double> value = c.figures.*gauge.figure; value && *value > 0)
      add(gauge.name, *value, c.noise);
  }
  for (const auto& [collective, bytes, rate] : c.bandwidths) add(collective, rate, bandwidth_noise(bytes));
  return all;
}

bool Night::is_same_run(const Night& other) const {
  // A run starts with its first shard, so a part of it may start later.
  const bool is_part = (!is_whole() || !other.is_whole()) && cases.size() != other.cases.size();
  if (is_part ? std::abs(time - other.time) > 86400 : time != other.time) return false;
  const bool has_all = !files.empty() && !other.files.empty();
  const auto sorted = [](const Facts& all) { return std::set(all.begin(), all.end()); };
  if (!is_part && (cases.size() != other.cases.size() || (has_all && sorted(facts) != sorted(other.facts))))
    return false;
  std::map<std::string_view, const Observed*> own;
  for (const Observed& c : cases) own[c.id] = &c;
  size_t common = 0;
  for (const Observed& c : other.cases) {
    if (!own.contains(c.id)) continue;
    if (!is_same_measurement(*own[c.id], c, has_all)) return false;
    ++common;
  }
  return common == std::min(cases.size(), other.cases.size()) && (common > 0 || time == other.time);
}

}  // namespace isograd
