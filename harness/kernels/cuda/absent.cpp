#include "harness/kernels/fused.hpp"

namespace isograd::kernels {

std::unique_ptr<Kernels> make_cuda_kernels() {
  fail(
      "this isograd was built without its CUDA kernels; build it with nvcc and -DISOGRAD_CUDA_KERNELS=ON, or add --set "
      "kernels=plain");
}

}  // namespace isograd::kernels
