#include "harness/worker/collectives.hpp"

namespace isograd {

CaseEnding benchmark_collectives(const Case& /*c*/, const CommunicatorPtr& /*world*/, Communicator& /*host*/,
                                 at::Device /*device*/) {
  return {.unsupported = "this isograd was built without Google Benchmark, which the collective benchmarks need"};
}

}  // namespace isograd
