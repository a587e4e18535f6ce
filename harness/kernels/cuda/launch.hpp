#pragma once

#include <cuda_runtime_api.h>

#include "harness/kernels/arithmetic.hpp"

namespace isograd::kernels::cuda {

/// Queues the loop on the stream, which is one of the current device's.
cudaError_t launch(const Loop& loop, cudaStream_t stream);

}  // namespace isograd::kernels::cuda
