#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "harness/measure/gpu_utilisation.hpp"
#include "harness/measure/memory.hpp"

extern const char* const nvml_standin;  // The library's path, which CMake writes.

namespace isograd {
namespace {

using testing::HasSubstr;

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

TEST(GpuUtilisation, AveragesNvmlsReadings) {
  std::optional<double> share;
  // However slow the machine, some pause is long enough for a reading.
  for (int milliseconds = 10; !share && milliseconds < 10000; milliseconds *= 2) {
    GpuUtilisation gauge("GPU-busy", nvml_standin, 0.001);
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    share = gauge.finish().share;
  }
  EXPECT_EQ(share, 0.75);
}

TEST(GpuUtilisation, SaysWhyItHasNoFigure) {
  const auto reason = [](const std::string& uuid, const std::string& library) {
    const GpuUtilisation::Result result = GpuUtilisation(uuid, library, 1000).finish();
    return result.share ? "(measured)" : result.why_none;
  };
  EXPECT_THAT(reason("GPU-busy", nvml_standin), HasSubstr("raise timed_steps"));
  EXPECT_THAT(reason("GPU-mig", nvml_standin), HasSubstr("Not Supported"));
  EXPECT_THAT(reason("GPU-other", nvml_standin), HasSubstr("Not Found"));
  EXPECT_THAT(reason("GPU-busy", "libno-such-library.so"), HasSubstr("cannot be loaded"));
}

}  // namespace
}  // namespace isograd
