#include "harness/cli/forecast.hpp"

#include "harness/support/error.hpp"
#include "harness/support/table.hpp"
#include "reports/compare/environment.hpp"

namespace isograd {

Forecast::Forecast(const Case& c, const Report& report, const PlanArguments& arguments) {
  try {
    basis = calibrate(report.cases, c);
  } catch (const UsageError& error) {
    refuse("--calibration {}: {}", quote(arguments.calibration), error.what());
  }
  Calibration& calibration = basis.calibration;
  const auto gpus = static_cast<int>(Capacity::of(report).gpus / std::max<int64_t>(Capacity::of(report).hosts, 1));
  if (calibration.on_gpus && gpus > 0) calibration.ranks_per_host = gpus;
  if (arguments.ranks_per_host > 0) calibration.ranks_per_host = arguments.ranks_per_host;
  step = predict_step(c.workload, c.layout, calibration);
  tokens_per_second = static_cast<double>(c.workload.batch * c.workload.seq_len) / step.seconds();
  if (step.borrows_links) {
    basis.doubts.emplace_back(
        calibration.across_hosts.ranks == 0
            ? "No link between hosts was measured, so they are taken to be as fast as those within one."
            : "No link within a host was measured, so they are taken to be as slow as those between hosts.");
  }
  if (c.layout.world_size() > basis.ranks)
    basis.doubts.emplace_back("A larger cluster also has congestion and stragglers, which this leaves out.");
}

std::string Forecast::text() const {
  return '\n' +
         wrap(fmt::format("Predicted step: {}, for {} tokens a second. Of that, {} is compute, {} exposed "
                          "communication and {} bubble.",
                          format_seconds(step.seconds()), format_count(tokens_per_second),
                          format_seconds(step.compute_seconds), format_seconds(step.exposed_seconds),
                          format_seconds(step.bubble_seconds))) +
         wrap(trim(
             fmt::format("This is a prediction, not a measurement. It is from {} and links of up to {}, for hosts of "
                         "{}. {}",
                         printable(basis.products_from), count_of(basis.ranks, "rank"),
                         count_of(basis.calibration.ranks_per_host, "rank"), join(basis.doubts, " "))));
}

Json Forecast::json() const {
  return {{"is_prediction", true},
          {"step_seconds", step.seconds()},
          {"tokens_per_second", tokens_per_second},
          {"compute_seconds", step.compute_seconds},
          {"exposed_seconds", step.exposed_seconds},
          {"bubble_seconds", step.bubble_seconds},
          {"products_from", basis.products_from},
          {"measured_ranks", basis.ranks},
          {"ranks_per_host", basis.calibration.ranks_per_host},
          {"doubts", basis.doubts}};
}

std::vector<Forecast> forecasts_of(const Suite& suite, const PlanArguments& arguments) {
  if (arguments.calibration.empty()) return {};
  const std::vector<Report> runs = read_runs({arguments.calibration});
  if (runs.size() != 1)
    refuse("--calibration {} holds {} runs; give one's folder", quote(arguments.calibration), runs.size());
  std::vector<Forecast> forecasts;
  for (const Case& c : suite.cases) forecasts.emplace_back(c, runs.front(), arguments);
  return forecasts;
}

}  // namespace isograd
