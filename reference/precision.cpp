#include "reference/precision.hpp"

#include <cstdlib>

namespace isograd::reference {

void configure_kernels(bool deterministic) {
  // cuBLAS reads this when it starts, and repeats itself only with it.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  at::Context& context = at::globalContext();
  context.setAllowTF32CuBLAS(false);
  context.setAllowBF16ReductionCuBLAS(false);
  context.setAllowFP16ReductionCuBLAS(false);
  // LibTorch prefers cuDNN's attention on recent GPUs, but not when it must be deterministic. A benchmark would then
  // time a kernel that was never judged.
  context.setSDPUseCuDNN(false);
  context.setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
}

}  // namespace isograd::reference
