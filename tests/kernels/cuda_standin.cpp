// A block's threads are fibres. Each runs until its next barrier, one after another, so a thread that reads another's
// value with no barrier between them gets a stale one. The build makes a misaligned pack trap, as it would on a GPU.

#include "tests/kernels/cuda_standin.hpp"

#include <ucontext.h>

#include <functional>
#include <stdexcept>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier,cppcoreguidelines-avoid-non-const-global-variables)
namespace {

struct {
  unsigned x;
} blockIdx, threadIdx;

ucontext_t scheduler;
std::vector<ucontext_t> fibres;
std::function<void()> kernel_body;
size_t finished = 0;

void __syncthreads() { swapcontext(&fibres[threadIdx.x], &scheduler); }

}  // namespace

#define __global__
#define __shared__ static
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier,cppcoreguidelines-avoid-non-const-global-variables)

#include "harness/kernels/cuda/grid.hpp"

namespace isograd::kernels {
namespace {

void run_fibres() {
  constexpr size_t stack_bytes = 1 << 15;
  static std::vector<char> stacks(cuda::block_size * stack_bytes);
  fibres.resize(cuda::block_size);
  for (size_t i = 0; i < fibres.size(); ++i) {
    getcontext(&fibres[i]);
    fibres[i].uc_stack = {stacks.data() + i * stack_bytes, 0, stack_bytes};
    fibres[i].uc_link = &scheduler;
    makecontext(
        &fibres[i],
        [] {
          kernel_body();
          ++finished;
        },
        0);
  }
  for (finished = 0; finished == 0;) {
    for (threadIdx.x = 0; threadIdx.x < cuda::block_size; ++threadIdx.x) swapcontext(&scheduler, &fibres[threadIdx.x]);
  }
  if (finished != fibres.size()) throw std::logic_error("some threads of a block did not reach a barrier");
}

template <class L>
void run_grid(const L& loop) {
  cuda::choose_grid(loop, [&](void (*kernel)(L), int64_t blocks) {
    kernel_body = [&] { kernel(loop); };
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      if constexpr (Reduces<L>) {
        run_fibres();
      } else {
        for (threadIdx.x = 0; threadIdx.x < cuda::block_size; ++threadIdx.x) kernel(loop);
      }
    }
  });
}

}  // namespace

void run_as_cuda(const Loop& loop) {
  std::visit([](const auto& one) { run_grid(one); }, loop);
}

}  // namespace isograd::kernels
