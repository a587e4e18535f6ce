// The only file that nvcc compiles. It includes nothing of LibTorch, which would take it minutes.

#include "harness/kernels/cuda/grid.hpp"
#include "harness/kernels/cuda/launch.hpp"

namespace isograd::kernels::cuda {
namespace {

template <class L>
cudaError_t launch_one(L loop, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  choose_grid(loop, [&](void (*kernel)(L), int64_t blocks) {
    void* arguments[] = {&loop};
    status = cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(block_size), arguments, 0, stream);
  });
  return status;
}

}  // namespace

cudaError_t launch(const Loop& loop, cudaStream_t stream) {
  return std::visit([&](const auto& one) { return launch_one(one, stream); }, loop);
}

}  // namespace isograd::kernels::cuda
