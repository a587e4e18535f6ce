#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "harness/measure/memory.hpp"

namespace isograd {
namespace {

TEST(Memory, FollowsTensorsAndKeepsTheirPeak) {
  count_cpu_tensors();
  reset_peak_memory(at::kCPU);
  const int64_t before = tensor_memory(at::kCPU).live;
  const at::Tensor kept = at::empty({1000}, at::kFloat);
  at::empty({500}, at::kDouble).reset();
  EXPECT_EQ(tensor_memory(at::kCPU).live - before, 4000);
  EXPECT_EQ(tensor_memory(at::kCPU).peak - before, 8000);
  reset_peak_memory(at::kCPU);
  EXPECT_EQ(tensor_memory(at::kCPU).peak - before, 4000);
}

}  // namespace
}  // namespace isograd
