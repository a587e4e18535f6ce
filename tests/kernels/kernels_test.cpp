#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <gmock/gmock.h>

#include "harness/kernels/cpu/onednn.hpp"
#include "harness/kernels/fused.hpp"
#include "reference/layers.hpp"
#include "tests/kernels/cuda_standin.hpp"

namespace isograd::kernels {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Into = Kernels::Into;

constexpr double eps = std::numeric_limits<float>::epsilon();
constexpr float infinity = std::numeric_limits<float>::infinity();

class Running : public LoopKernels {
 public:
  explicit Running(std::function<void(const Loop&)> runner) : runner_(std::move(runner)) {}

  // The plain forms of these round more often in bf16 than the check allows a fused kernel.
  Attended attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                     int64_t head_dim) const override {
    return make_cpu_kernels(cpu::widest_vectors())->attention(q, k, v, seq_len, head_dim);
  }

 private:
  void run(const Loop& loop, at::Device /*device*/) const override { runner_(loop); }

  std::function<void(const Loop&)> runner_;
};

const Kernels& fused() { return kernels_for(at::kCPU, Precision::Fp32, false); }

double distance(const at::Tensor& got, const at::Tensor& right) {
  return ((got.to(at::kDouble) - right).norm() / right.norm()).item<double>();
}

class Seeded : public testing::Test {
  void SetUp() override { at::manual_seed(0); }
};

using Arithmetic = Seeded;
using Fused = Seeded;
using Attention = Seeded;

TEST(OneDnn, ItsTilesGiveTheWholeProductOfAnyStridesSetOrAdded) {
  if (!cpu::has_onednn()) GTEST_SKIP() << "this LibTorch has no oneDNN";
  at::manual_seed(0);
  for (const bool transposes : {false, true}) {
    const at::Tensor a = transposes ? at::randn({1026, 1100}).t() : at::randn({1100, 1026});
    const at::Tensor b = transposes ? at::randn({1030, 1026}).t() : at::randn({1026, 1030});
    const at::Tensor right = a.to(at::kDouble).mm(b.to(at::kDouble));
    const at::Tensor result = at::full({1100, 1040}, NAN).slice(1, 5, 1035);
    cpu::multiply_by_onednn(result, Into::Set, a, b);
    EXPECT_LT(distance(result, right), 6 * eps);
    cpu::multiply_by_onednn(result, Into::Add, a, b);
    EXPECT_LT(distance(result, 2 * right), 6 * eps);
  }
}

TEST_F(Arithmetic, TheExponentialIsWithinOneUnit) {
  double worst = 0;
  for (int i = -87000; i <= 87000; ++i) {
    const float x = static_cast<float>(i) / 1000;
    worst = std::max(worst, std::abs(exponential(x) / std::exp(static_cast<double>(x)) - 1));
  }
  EXPECT_LT(worst, eps);
  EXPECT_EQ(exponential(-88), 0);
  EXPECT_EQ(exponential(-infinity), 0);
  EXPECT_TRUE(std::isnan(exponential(std::nanf(""))));
  EXPECT_EQ(sigmoid(1e30F), 1);
  EXPECT_LT(sigmoid(-1e30F), 1e-37);
}

TEST_F(Arithmetic, RoundsToBf16AsLibTorchDoes) {
  for (uint32_t high = 0; high <= 0xffff; ++high) {
    for (const uint32_t low : {0U, 1U, 0x7fffU, 0x8000U, 0x8001U, 0xffffU}) {
      const auto value = from_bits<float>(high << 16U | low);
      ASSERT_EQ(static_cast<uint16_t>(narrow<Bf16>(value)), c10::BFloat16(value).x) << value;
    }
  }
}

TEST_F(Fused, PassTheCheckAtEveryVectorWidthOfThisCpu) {
  for (const auto vectors : {cpu::Vectors::Baseline, cpu::Vectors::Avx2, cpu::Vectors::Avx512}) {
    if (vectors > cpu::widest_vectors()) continue;
    for (const auto dtype : {at::kFloat, at::kBFloat16})
      EXPECT_NO_THROW(check_kernels(*make_cpu_kernels(vectors), at::kCPU, dtype));
  }
}

TEST_F(Arithmetic, LibTorchsFp8ProductIsTheEmulatedOneAtAnySize) {
  const reference::Quantised gradient = reference::quantise(at::randn({19, 5}) / 1000, reference::fp8_backward);
  const reference::Quantised input = reference::quantise(at::randn({19, 33}), reference::fp8_forward);
  const at::Tensor right = gradient.real(at::kDouble).t().mm(input.real(at::kDouble));
  EXPECT_LT(distance(Kernels().fp8_product(gradient.t(), input), right), 4 * eps);
  EXPECT_LT(distance(scaled_product(gradient.t(), input), right), 4 * eps);
}

TEST_F(Fused, PassTheCheckOnCudasGrid) {
  for (const auto dtype : {at::kFloat, at::kBFloat16})
    EXPECT_NO_THROW(check_kernels(Running(run_as_cuda), at::kCPU, dtype));
}

TEST_F(Fused, TakeNoPacksFromColumnsThatStartOutOfLine) {
  const at::Tensor both = at::randn({5, 40});
  const at::Tensor gate = both.narrow(1, 1, 16);
  const at::Tensor up = both.narrow(1, 24, 16);
  EXPECT_TRUE(Running(run_as_cuda).swiglu(gate, up).allclose(at::silu(gate) * up));
}

TEST_F(Fused, ALoopThatSkipsARowIsNamed) {
  // In the order of `Loop`, where each but the last comes in fp32 and then in bf16.
  const std::vector<std::string> names = {"swiglu",           "swiglu_backward", "rotate",
                                          "sum_exponentials", "logit_gradients", "dropout_mask"};
  // This fills new tensors with NaN, so that a skipped row cannot be right by what the memory held before.
  reference::configure_kernels(/*deterministic=*/true);
  for (size_t broken = 0; broken < std::variant_size_v<Loop>; ++broken) {
    const Running kernels([&](const Loop& loop) {
      const int64_t rows = std::visit([](const auto& one) { return one.extent.rows; }, loop);
      cpu::run(cpu::widest_vectors(), loop, {0, rows - (loop.index() == broken ? 1 : 0)});
    });
    const bool bf16 = broken % 2 == 1;
    EXPECT_THAT(
        [&] { check_kernels(kernels, at::kCPU, bf16 ? at::kBFloat16 : at::kFloat); },
        ThrowsMessage<std::runtime_error>(AllOf(HasSubstr(fmt::format("kernel {} failed its check on cpu in {}",
                                                                      names.at(broken / 2), bf16 ? "bf16" : "fp32")),
                                                HasSubstr("kernels=plain"))));
  }
}

/// One of the kernels that are no shared loop is slightly wrong.
class Spoilt : public Running {
 public:
  explicit Spoilt(std::string name) : Running(run_as_cuda), name_(std::move(name)) {}

  void multiply(const at::Tensor& result, Into into, const at::Tensor& a, const at::Tensor& b) const override {
    Running::multiply(result, name_ == "multiply" ? Into::Add : into, a, b);
  }
  Normed rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon, at::ScalarType dtype) const override {
    return Running::rms_norm(x, weight, name_ == "rms_norm" ? 0 : epsilon, dtype);
  }
  at::Tensor rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& inverse_std, const at::Tensor& skip,
                               const at::Tensor& of_weight) const override {
    if (name_ == "rms_norm_backward") of_weight.zero_();
    return Running::rms_norm_backward(gradient, x, weight, inverse_std, skip, of_weight);
  }
  Attended attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                     int64_t head_dim) const override {
    return Running::attention(q, k, v, name_ == "attention" ? 2 * seq_len : seq_len, head_dim);
  }
  at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) const override {
    return Running::sum_of_squares(name_ == "sum_of_squares" ? std::vector{tensors.front()} : tensors);
  }
  at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) const override {
    TORCH_CHECK(name_ != "swiglu", "no kernel image");
    return Running::swiglu(gate, up);
  }

 private:
  std::string name_;
};

TEST_F(Fused, AnyOtherThatIsWrongOrCannotStartIsNamed) {
  for (const char* name : {"multiply", "rms_norm", "rms_norm_backward", "attention", "sum_of_squares", "swiglu"}) {
    EXPECT_THAT([&] { check_kernels(Spoilt(name), at::kCPU, at::kBFloat16); },
                ThrowsMessage<std::runtime_error>(HasSubstr(fmt::format("kernel {} failed", name))));
  }
}

TEST_F(Fused, AreLeftOutWhenAskedInFp64AndOnOtherDevices) {
  const auto is_fused = [](const Kernels& kernels) { return dynamic_cast<const LoopKernels*>(&kernels) != nullptr; };
  EXPECT_TRUE(is_fused(kernels_for(at::kCPU, Precision::Bf16, false)));
  EXPECT_FALSE(is_fused(kernels_for(at::kCPU, Precision::Bf16, true)));
  EXPECT_FALSE(is_fused(kernels_for(at::kCPU, Precision::Fp64, false)));
  EXPECT_FALSE(is_fused(kernels_for(at::Device(c10::DeviceType::PrivateUse1, 0), Precision::Fp32, false)));
}

TEST_F(Fused, GiveTheSameBitsOnAnyNumberOfThreads) {
  for (const auto dtype : {at::kFloat, at::kBFloat16}) {
    const at::Tensor x = at::randn({600, 256}).to(dtype);
    const auto results = [&](int threads) {
      at::set_num_threads(threads);
      const at::Tensor angles = x.narrow(0, 0, 100).narrow(1, 0, 16).to(at::kFloat).contiguous();
      const at::Tensor turned = at::empty_like(x);
      fused().rotate(turned, x, angles, angles, 1);
      const auto [normed, inverse_std] = fused().rms_norm(x, x[0], 1e-5, dtype);
      const at::Tensor of_weight = at::zeros({256});
      const at::Tensor of_x = fused().rms_norm_backward(turned.clone(), x, x[0], inverse_std, x, of_weight);
      const auto [mixed, backward] = fused().attention(x.clone(), turned.clone(), normed.clone(), 100, 32);
      std::vector<at::Tensor> all = backward(x);
      all.insert(all.end(),
                 {turned, normed, of_weight, of_x, mixed, fused().swiglu(x, turned),
                  fused().sum_exponentials(x, inverse_std), fused().sum_of_squares({x.flatten().to(at::kFloat)})});
      return all;
    };
    const std::vector<at::Tensor> several = results(3);
    const std::vector<at::Tensor> one = results(1);
    for (size_t i = 0; i < one.size(); ++i) EXPECT_TRUE(one[i].equal(several[i])) << i;
  }
}

TEST_F(Fused, SumSquaresToFarBelowAUnitOfFp32) {
  const at::Tensor values = at::randn({3'000'001}).exp_();
  EXPECT_LT(distance(fused().sum_of_squares({values}), values.to(at::kDouble).square().sum()), eps / 1000);
}

TEST_F(Fused, MultiplyByALargeMatrixInSlices) {
  const at::Tensor table = at::randn({5000, 1024});
  for (const at::Tensor& b : {table, table.t()}) {
    const at::Tensor a = at::randn({3, b.size(0)}).to(at::kBFloat16);
    const at::Tensor right = at::mm(a.to(at::kDouble), b.to(at::kBFloat16).to(at::kDouble));
    const at::Tensor sum = fused().product(a, b, at::kFloat);
    const double rounding = reference::multiplies_through_fp32(a) ? 16 * eps : 0x1p-8;
    EXPECT_LT(distance(sum, right), rounding);
    fused().multiply(sum, Into::Add, a, b);
    EXPECT_LT(distance(sum, 2 * right), rounding);
    EXPECT_LT(distance(fused().product(a, b, at::kBFloat16), right), 0x1p-8);
  }
}

TEST_F(Fused, KeepLogitsThatAreFarApartFinite) {
  const at::Tensor logits = at::tensor({-3e4F, 200.0F, -infinity, 199.0F}).view({1, 4});
  const at::Tensor largest = logits.amax(1, /*keepdim=*/true);
  const at::Tensor right = logits.softmax(1, at::kDouble) - at::tensor({1.0, 0.0, 0.0, 0.0}, at::kDouble);
  fused().logit_gradients(logits, largest, fused().sum_exponentials(logits, largest), at::ones({1, 1}),
                          at::zeros({1, 1}, at::kLong));
  EXPECT_LT(distance(logits, right), eps);
}

/// The output and the three gradients, of two sequences.
std::vector<at::Tensor> attend(const Kernels& kernels, const std::vector<at::Tensor>& in, int64_t head_dim,
                               at::ScalarType dtype) {
  const auto copy = [&](int i) { return in[i].to(dtype, /*non_blocking=*/false, /*copy=*/true); };
  const auto [output, backward] = kernels.attention(copy(0), copy(1), copy(2), in[0].size(0) / 2, head_dim);
  std::vector<at::Tensor> results = backward(copy(3));
  results.push_back(output);
  return results;
}

std::vector<at::Tensor> attention_inputs(int64_t seq_len, int64_t heads, int64_t kv_heads, int64_t head_dim) {
  const auto draw = [&](int64_t count) { return at::randn({2 * seq_len, count * head_dim}); };
  // Scores of about ±4 give peaked rows, as trained models have.
  return {draw(heads) * 4, draw(kv_heads), draw(kv_heads), draw(heads)};
}

TEST_F(Attention, IsAsExactAsLibTorchsAtAnyShape) {
  for (const auto& [seq_len, heads, kv_heads, head_dim] : std::vector<std::array<int64_t, 4>>{
           {2, 3, 1, 5}, {32, 2, 2, 32}, {33, 9, 3, 64}, {130, 4, 1, 80}, {700, 1, 1, 16}}) {
    const std::vector<at::Tensor> in = attention_inputs(seq_len, heads, kv_heads, head_dim);
    const std::vector<at::Tensor> right = attend(Kernels(), in, head_dim, at::kDouble);
    const std::vector<at::Tensor> theirs = attend(Kernels(), in, head_dim, at::kFloat);
    const std::vector<at::Tensor> ours = attend(fused(), in, head_dim, at::kFloat);
    for (size_t i = 0; i < right.size(); ++i)
      EXPECT_LT(distance(ours[i], right[i]), 2 * distance(theirs[i], right[i]) + eps) << seq_len << " tensor " << i;
  }
}

TEST_F(Attention, RepeatsKeysAndValuesWhereNoFusedKernelTakesGroupedQueries) {
  static std::vector<int64_t> key_heads;
  const auto watch = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (std::string_view(call.name()) == "aten::scaled_dot_product_attention")
      key_heads.push_back(call.inputs()[1].toTensor().size(1));
    return nullptr;
  };
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(watch).needsInputs(true));
  const std::vector<at::Tensor> in = attention_inputs(9, 6, 2, 8);
  const std::vector<at::Tensor> grouped = attend(Kernels(), in, 8, at::kDouble);
  at::globalContext().setSDPUseFlash(false);
  const std::vector<at::Tensor> repeated = attend(Kernels(), in, 8, at::kDouble);
  at::globalContext().setSDPUseFlash(true);
  at::removeCallback(handle);
  EXPECT_THAT(key_heads, testing::ElementsAre(2, 6));
  for (size_t i = 0; i < grouped.size(); ++i) EXPECT_LT(distance(repeated[i], grouped[i]), 1e-13);
}

TEST_F(Attention, HasTheSameKernelsToChooseFromWhetherJudgedOrTimed) {
  for (const bool deterministic : {true, false}) {
    at::globalContext().setSDPUseCuDNN(true);
    reference::configure_kernels(deterministic);
    EXPECT_FALSE(at::globalContext().userEnabledCuDNNSDP());
  }
}

}  // namespace
}  // namespace isograd::kernels
