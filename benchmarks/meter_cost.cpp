// What measuring adds to a step, as a share of a llama-small step, for one rank of each layout.
//
// The cost depends on the number of calls and not on their size. So it is taken where it stands out from the noise: on
// a model with llama-small's layers and next to nothing in them. Communication is left out throughout.

#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>

#include "harness/comm/null.hpp"
#include "harness/measure/memory.hpp"
#include "harness/parallel/engine.hpp"
#include "harness/spec/case.hpp"
#include "harness/support/statistics.hpp"
#include "harness/support/system.hpp"
#include "harness/worker/meter.hpp"

namespace isograd {
namespace {

double median_step(const Json& keys, bool metered, int steps) {
  const Case c = resolve_case(keys);
  const auto record = std::make_unique<FlightRecord>();
  Meter meter(at::kCPU, *record);
  const CommunicatorPtr world = std::make_shared<NullCommunicator>(0, c.world_size());
  const auto engine = make_native_engine({c.workload, plan_rank(c.workload, c.layout, make_schedule(c.layout), 0),
                                          metered ? logged(world, meter) : world});
  std::vector<double> seconds;
  for (int step = 0; step < steps; ++step) {
    const double start = seconds_now();
    if (metered) meter.begin_step(step, /*timed=*/true);
    engine->compute_gradients(step);
    engine->update(step);
    trace::Manifest manifest;
    if (metered) meter.end_step(manifest);
    seconds.push_back(seconds_now() - start);
  }
  return median(seconds);
}

void measure(benchmark::State& state, const char* layout) {
  const Json full = {{"model", "llama-small"}, {"layout", layout}};
  Json hollow = full;
  hollow.update({{"hidden", 16}, {"ffn", 8}, {"vocab", 8}, {"seq_len", 2}});
  while (state.KeepRunning()) {
    std::vector<double> added(15);
    for (double& seconds : added) seconds = median_step(hollow, true, 10) - median_step(hollow, false, 10);
    const double step = median_step(full, true, 3);
    state.counters["added_ms"] = 1e3 * median(added);
    state.counters["step_ms"] = 1e3 * step;
    state.counters["percent"] = 100 * median(added) / step;
  }
}

}  // namespace
}  // namespace isograd

int main(int argc, char** argv) {
  at::set_num_threads(1);
  isograd::keep_freed_memory();
  isograd::count_cpu_tensors();
  for (const char* layout : {"ddp=2", "fsdp=2", "tp=2", "pp=2,microbatches=8"})
    benchmark::RegisterBenchmark(layout, isograd::measure, layout)->Iterations(1)->Unit(benchmark::kSecond);
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
