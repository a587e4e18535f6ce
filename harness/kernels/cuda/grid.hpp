#pragma once

#include "harness/kernels/arithmetic.hpp"

// How a loop is spread over CUDA's blocks and threads. nvcc compiles it for GPUs, and the tests compile it against a
// stand-in for CUDA's built-ins, so it uses no more of those than block and thread indices, shared memory and barriers.

namespace isograd::kernels::cuda {

constexpr int block_size = 256;

/// One thread for each N columns of each row.
template <int N, class L>
__global__ void map_packs(const L loop) {
  const int64_t packs = loop.extent.columns / N;
  const int64_t index = int64_t{blockIdx.x} * block_size + threadIdx.x;
  const int64_t row = index / packs;
  if (row < loop.extent.rows) loop.template apply<N>(row, (index - row * packs) * N);
}

/// One block for each row. The order of the sum is fixed, so the result repeats bit for bit.
template <int N, class L>
__global__ void sum_rows(const L loop) {
  __shared__ double partial[block_size];
  const int64_t row = blockIdx.x;
  const auto thread = static_cast<int>(threadIdx.x);
  double sum = 0;
  for (int64_t column = thread * N; column < loop.extent.columns; column += block_size * N)
    sum += loop.template term<N>(row, column);
  partial[thread] = sum;
  for (int half = block_size / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) partial[thread] += partial[thread + half];
  }
  if (thread == 0) loop.sums[row] = static_cast<float>(partial[0]);
}

/// Calls `start(kernel, blocks)` with the kernel that suits the loop, unless the loop is empty.
template <class L, class Start>
void choose_grid(const L& loop, Start start) {
  const auto [rows, columns] = loop.extent;
  if (rows == 0 || columns == 0) return;
  const bool packed = columns % pack_size == 0 && loop.aligned();
  if constexpr (Reduces<L>) {
    start(packed ? &sum_rows<pack_size, L> : &sum_rows<1, L>, rows);
  } else {
    const int64_t threads = rows * (packed ? columns / pack_size : columns);
    start(packed ? &map_packs<pack_size, L> : &map_packs<1, L>, (threads + block_size - 1) / block_size);
  }
}

}  // namespace isograd::kernels::cuda
