#include "harness/bench/calibration.hpp"

#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// How many of these ranks share the first one's host.
int with_the_first(const CaseResult& result, const std::vector<int>& ranks) {
  const auto host = [&](int rank) { return result.verdict.ranks.at(rank).host; };
  return static_cast<int>(std::ranges::count(ranks, host(ranks.front()), host));
}

int sharing_a_host(const CaseResult& result, const CollectiveResult& row) {
  if (row.axis == within_hosts_axis || row.axis == across_hosts_axis)
    return row.axis == within_hosts_axis ? row.ranks : 1;
  const Mesh mesh(parse_layout(result.layout));
  const auto axis = std::ranges::find(axis_table(), row.axis, &AxisSpec::name);
  return with_the_first(result,
                        (axis == axis_table().end() ? mesh.expert_group(0) : mesh.group(0, {axis->axis})).ranks);
}

bool is_timed(const CaseResult& result) {
  return result.verdict.status == Status::Pass && result.verdict.metrics.step_seconds && !result.triage &&
         contains(engine_names(), result.engine) &&
         std::ssize(result.verdict.ranks) >= parse_layout(result.layout).world_size();
}

}  // namespace

void add_links(const CaseResult& result, Calibration& calibration) {
  std::map<std::string, LinkTimes> by_axis;
  for (const CollectiveResult& row : result.bench ? result.bench->collectives : std::vector<CollectiveResult>{}) {
    if (row.ranks < 2 || row.bytes <= 0 || !(row.seconds > 0)) continue;
    LinkTimes& times = by_axis.try_emplace(row.axis, LinkTimes{row.ranks, sharing_a_host(result, row)}).first->second;
    times.seconds[row.operation][row.bytes] = row.seconds;
  }
  for (const auto& [axis, times] : by_axis) {
    LinkTimes& known = times.ranks_on_a_host == times.ranks ? calibration.within_hosts : calibration.across_hosts;
    if (times.ranks > known.ranks) known = times;
  }
}

double fit_flops(const Case& c, const CaseResult& result, Calibration calibration) {
  calibration.flops = 1;
  const double work = predict_step(c.workload, c.layout, calibration).mean_compute_seconds;
  double seconds = 0;
  for (const RankResult& rank : result.verdict.ranks) seconds += rank.compute_seconds.value_or(NAN);
  if (seconds > 0) return work * static_cast<double>(result.verdict.ranks.size()) / seconds;
  // The engine cannot tell its work from its waits, so the whole step must come out right.
  const double step = result.verdict.metrics.step_seconds.value_or(StepSeconds{}).median;
  double slow = work / step;
  double fast = 100 * slow;
  for (int halving = 0; halving < 16; ++halving) {
    calibration.flops = std::sqrt(slow * fast);
    (predict_step(c.workload, c.layout, calibration).seconds() > step ? slow : fast) = calibration.flops;
  }
  return fast;
}

Calibrated calibrate(const std::vector<CaseResult>& results, const Case& wanted) {
  Calibrated found;
  Calibration& calibration = found.calibration;
  const std::string precision = wanted.config.at("precision");
  const auto likeness = [&](const CaseResult& result) {
    return std::tuple(result.engine == wanted.engine->name, result.model == wanted.workload.model.name,
                      !result.oversubscribed, result.bench.has_value(), result.world_size);
  };
  const CaseResult* closest = nullptr;
  for (const CaseResult& result : results) {
    if (!is_timed(result)) continue;
    add_links(result, calibration);
    std::vector<int> ranks(result.verdict.ranks.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    calibration.ranks_per_host = std::max(calibration.ranks_per_host, with_the_first(result, ranks));
    found.ranks = std::max(found.ranks, result.world_size);
    if (result.precision == precision && (closest == nullptr || likeness(result) > likeness(*closest)))
      closest = &result;
  }
  if (closest == nullptr)
    refuse("it has no timed {0} case that passed; run `isograd bench --collectives --precision {0}`, or `isograd tune`",
           precision);
  if (wanted.layout.world_size() > 1 && calibration.within_hosts.ranks + calibration.across_hosts.ranks == 0)
    refuse("it has no times of links; run `isograd bench --collectives` on two ranks or more, or `isograd tune`");
  calibration.on_gpus = closest->device != "cpu";
  calibration.flops = fit_flops(resolve_case(closest->config), *closest, calibration);
  found.products_from = closest->id;
  if (closest->engine != wanted.engine->name)
    found.doubts.emplace_back("The products were measured on another engine.");
  if (closest->model != wanted.workload.model.name)
    found.doubts.emplace_back("The products were measured on another model, and larger ones run at a higher rate.");
  if (closest->oversubscribed) found.doubts.emplace_back("The measured ranks shared cores or GPUs.");
  return found;
}

}  // namespace isograd
