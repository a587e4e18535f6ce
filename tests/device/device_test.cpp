#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <gmock/gmock.h>

#include "harness/measure/memory.hpp"
#include "tests/device/standin.hpp"

namespace isograd {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

at::Device device(at::DeviceIndex index = 0) { return {standin_device::type, index}; }

auto raises(const char* text) { return ThrowsMessage<c10::Error>(HasSubstr(text)); }

c10::Stream new_stream() { return c10::impl::VirtualGuardImpl(standin_device::type).getNewStream(device()); }

void order(const c10::Stream& earlier, const c10::Stream& later) {
  c10::Event event(standin_device::type);
  event.record(earlier);
  event.block(later);
}

TEST(StandInDevice, ComputesWhatTheCpuDoes) {
  const auto compute = [](at::Device where) {
    const at::Tensor x = at::arange(24, at::dtype(at::kDouble).device(where)).view({4, 6}).requires_grad_();
    const at::Tensor y = at::cat({x.t().mm(x).softmax(1), x.narrow(0, 1, 2).sin()});
    (y * y).sum().backward();
    EXPECT_EQ(x.grad().device(), where);
    return x.grad().cpu();
  };
  EXPECT_TRUE(compute(device(1)).allclose(compute(at::kCPU), 1e-12, 0));
  EXPECT_TRUE(at::empty({3}, device()).isnan().all().item<bool>());
}

TEST(StandInDevice, RaisesOnAnOperationThatMixesDevices) {
  const at::Tensor here = at::ones({2, 2}, device());
  const at::Tensor host = at::ones({2, 2});
  EXPECT_THAT([&] { here.mm(host); }, raises("device"));
  EXPECT_THAT([&] { host.add_(here); }, raises("device"));
  EXPECT_THAT([&] { here.add(at::ones({2, 2}, device(1))); }, raises("device"));
  EXPECT_THAT([&] { here.index_select(0, at::zeros({1}, at::kLong)); }, raises("mixes devices"));
  EXPECT_THAT([&] { at::cat({here, host}); }, raises("device"));
  // CUDA allows these.
  EXPECT_EQ(here.mul(at::full({}, 3.0)).index({at::zeros({1}, at::kLong)}).sum().item<float>(), 6);
}

TEST(StandInDevice, RaisesOnAReadThatNoEventOrdersAfterItsWrite) {
  const c10::Stream main = at::accelerator::getCurrentStream(0);
  const c10::Stream side = new_stream();
  const at::Tensor tensor = at::zeros({8}, device());
  const auto write = [&] {
    const c10::StreamGuard guard(side);
    tensor.narrow(0, 0, 4).fill_(1);
  };
  EXPECT_THAT(write, raises("no event orders a write"));
  order(main, side);
  // An event orders only what was queued before it.
  order(side, main);
  write();
  EXPECT_THAT([&] { tensor.sum(); }, raises("no event orders a read"));
  EXPECT_EQ(tensor.narrow(0, 4, 4).sum().item<float>(), 0);
  const c10::Stream third = new_stream();
  order(side, third);
  order(third, main);
  EXPECT_EQ(tensor.sum().item<float>(), 4);
  write();
  side.synchronize();
  EXPECT_EQ(tensor.sum().item<float>(), 4);
}

TEST(StandInDevice, RaisesOnMemoryFreedUnderAnotherStream) {
  const c10::Stream side = new_stream();
  at::Tensor tensor = at::zeros({8}, device());
  order(at::accelerator::getCurrentStream(0), side);
  {
    const c10::StreamGuard guard(side);
    tensor.fill_(1);
  }
  tensor.reset();
  EXPECT_THAT([] { at::zeros({1}, device()); }, raises("freed while another stream may still use it"));
}

TEST(StandInDevice, TheHostCannotReadItsMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const at::Tensor tensor = at::zeros({1}, device());
  EXPECT_EXIT(std::_Exit(static_cast<int>(*tensor.const_data_ptr<float>())), testing::KilledBySignal(SIGSEGV), "");
}

TEST(Memory, OnAGpuIsWhatWasAskedForAndWhatWasReserved) {
  at::accelerator::emptyCache();
  const at::Tensor kept = at::empty({1}, device(2));
  reset_peak_memory(device(2));
  const int64_t before = tensor_memory(device(2)).live;
  const at::Tensor small = at::empty({3}, device(2));
  at::empty({1 << 20}, device(2)).reset();
  const MemoryUse use = tensor_memory(device(2));
  EXPECT_EQ(use.live - before, 12);
  EXPECT_EQ(use.peak - before, 12 + (4 << 20));
  EXPECT_EQ(use.reserved, 6 << 20);
  EXPECT_EQ(tensor_memory(at::kCPU).reserved, std::nullopt);
}

}  // namespace
}  // namespace isograd
