#pragma once

#include "harness/kernels/arithmetic.hpp"

namespace isograd::kernels {

/// Runs the loop's CUDA kernel on host memory, with the grid that a GPU would get.
void run_as_cuda(const Loop& loop);

}  // namespace isograd::kernels
