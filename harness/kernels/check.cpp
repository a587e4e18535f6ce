#include <ATen/CPUGeneratorImpl.h>

#include "harness/kernels/kernels.hpp"
#include "harness/support/error.hpp"

namespace isograd::kernels {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Runs a kernel on operands that it may overwrite, and gives all its results.
using Trial = std::function<Tensors(const Kernels&, const Tensors&)>;

/// Some columns of a tensor, which then lie as the engine's do.
at::Tensor columns(const at::Tensor& tensor, int64_t part, int64_t parts) { return tensor.chunk(parts, 1)[part]; }

class Checker {
 public:
  /// Every row has `width` values, or a multiple of that.
  Checker(const Kernels& kernels, at::Device device, at::ScalarType working, int64_t width)
      : kernels_(kernels), device_(device), working_(working), width_(width) {}

  void check_products() {
    // An fp32 product is LibTorch's own, and whether that is exact enough is for the judge to say.
    if (working_ == at::kFloat) return;
    for (const auto into : {Kernels::Into::Set, Kernels::Into::Add}) {
      compare("multiply", {draw({width_, width_}, at::kFloat), draw({tokens, 2 * width_}), draw({tokens, width_})},
              Rounding::Several, [&](const Kernels& kernels, const Tensors& in) {
                kernels.multiply(in[0], into, columns(in[1], 1, 2).t(), in[2]);
                return Tensors{in[0]};
              });
    }
  }

  void check_norm(at::ScalarType stream) {
    const at::Tensor x = draw({tokens, width_}, stream, 0.1);
    const at::Tensor weight = draw({width_}, stream);
    constexpr double epsilon = 1e-3;
    compare("rms_norm", {x, weight}, Rounding::Once, [&](const Kernels& kernels, const Tensors& in) {
      const auto [output, inverse_std] =
          kernels.rms_norm(in[0], in[1], epsilon, in[0].scalar_type() == at::kDouble ? at::kDouble : working_);
      return Tensors{output, inverse_std};
    });
    const at::Tensor inverse_std = plain_.rms_norm(x, weight, epsilon, stream).inverse_std;
    compare("rms_norm_backward",
            {draw(x.sizes(), stream), x, weight, inverse_std, draw(x.sizes(), stream, 10), draw({width_}, at::kFloat)},
            stream == at::kFloat ? Rounding::Once : Rounding::Several, [&](const Kernels& kernels, const Tensors& in) {
              return Tensors{kernels.rms_norm_backward(in[0], in[1], in[2], in[3], in[4], in[5]), in[5]};
            });
  }

  void check_rope() {
    const at::Tensor angles = draw({seq_len, width_}, at::kFloat, 3);
    for (const int direction : {1, -1}) {
      compare("rotate", {draw({tokens, 12 * width_}), angles.cos(), angles.sin()}, Rounding::Once,
              [&](const Kernels& kernels, const Tensors& in) {
                kernels.rotate(columns(in[0], direction > 0 ? 0 : 1, 2), columns(in[0], 0, 2), in[1], in[2], direction);
                return Tensors{in[0]};
              });
    }
  }

  void check_attention() {
    // On other devices the plain form is the only one.
    if (!device_.is_cpu()) return;
    compare("attention", {draw({tokens, 8 * width_}), draw({tokens, 4 * width_})}, Rounding::Once,
            [&](const Kernels& kernels, const Tensors& in) {
              const auto [output, backward] =
                  kernels.attention(columns(in[0], 0, 2), columns(in[0], 2, 4), columns(in[0], 3, 4), seq_len, width_);
              Tensors results = backward(in[1]);
              results.push_back(output);
              return results;
            });
  }

  /// Two parts, of which some queries see nothing.
  void check_attention_in_parts() {
    if (!device_.is_cpu()) return;
    const at::Tensor place = at::arange(tokens, at::kInt).remainder(seq_len);
    const std::array visible = {at::stack({place - place.remainder(20), place + 1}, 1),
                                at::stack({place.remainder(5), (place * 7).remainder(seq_len)}, 1)};
    compare("attend", {draw({tokens, 12 * width_}, at::kFloat), draw({tokens, 4 * width_}, at::kFloat)}, Rounding::Once,
            [&](const Kernels& kernels, const Tensors& in) {
              const auto part = [&](const at::Tensor& all, int64_t i) {
                return Kernels::KeyPart{columns(all, 0, 3),
                                        columns(all, 2 + 2 * i, 6),
                                        columns(all, 3 + 2 * i, 6),
                                        visible.at(i),
                                        seq_len,
                                        width_};
              };
              const Kernels::Softmax softmax{at::zeros_like(in[1]), in[1].new_full({tokens, 4}, -1e30),
                                             in[1].new_zeros({tokens, 4})};
              for (const int64_t i : {0, 1}) kernels.attend(softmax, part(in[0], i));
              const at::Tensor means = (softmax.output * in[1]).view({tokens, 4, -1}).sum(2) / softmax.sums;
              const at::Tensor gradients = at::zeros_like(in[0]);
              for (const int64_t i : {0, 1}) {
                const Kernels::KeyPart sums = part(gradients, i);
                kernels.attend_backward({sums.q, sums.k, sums.v}, part(in[0], i), softmax, in[1], means);
              }
              return Tensors{softmax.output, softmax.sums, gradients};
            });
  }

  void check_swiglu() {
    const at::Tensor both = draw({tokens, 2 * width_}, {}, 3);
    compare("swiglu", {both}, Rounding::Once, [&](const Kernels& kernels, const Tensors& in) {
      return Tensors{kernels.swiglu(columns(in[0], 0, 2), columns(in[0], 1, 2))};
    });
    compare("swiglu_backward", {both, draw({tokens, width_})}, Rounding::Once,
            [&](const Kernels& kernels, const Tensors& in) {
              return Tensors{kernels.swiglu_backward(columns(in[0], 0, 2), columns(in[0], 1, 2), in[1]), in[0]};
            });
  }

  void check_cross_entropy() {
    // Rows that take a CUDA block more than one turn, with targets before them, at both ends, inside and after.
    const int64_t vocab = 100 * width_;
    const at::Tensor targets = at::tensor(Shape{-100, -1, 0, vocab / 2 + 1, vocab - 1, vocab}).unsqueeze(1).to(device_);
    const at::Tensor logits = draw({targets.size(0), vocab}, {}, 2);
    const at::Tensor largest = logits.amax(1, /*keepdim=*/true).to(at::kFloat);
    compare("sum_exponentials", {logits, largest}, Rounding::Once,
            [&](const Kernels& kernels, const Tensors& in) { return Tensors{kernels.sum_exponentials(in[0], in[1])}; });
    compare("logit_gradients",
            {logits, largest, plain_.sum_exponentials(logits, largest), draw(largest.sizes(), at::kFloat)},
            Rounding::Once, [&](const Kernels& kernels, const Tensors& in) {
              kernels.logit_gradients(in[0], in[1], in[2], in[3], targets);
              return Tensors{in[0]};
            });
  }

  void check_mask() {
    // Global indices beyond 32 bits.
    const reference::MaskBlock block{"check", 3, {1 << 20, (1 << 20) + tokens}, {5, 5 + width_}, 14336};
    compare("dropout_mask", {}, Rounding::Once, [&](const Kernels& kernels, const Tensors& /*in*/) {
      return Tensors{kernels.dropout_mask(7, 0.3, block, device_)};
    });
  }

  void check_squares() {
    compare("sum_of_squares", {draw({3000 * width_}, at::kFloat), draw({width_}, at::kFloat, 10)}, Rounding::Once,
            [&](const Kernels& kernels, const Tensors& in) { return Tensors{kernels.sum_of_squares(in)}; });
  }

 private:
  /// Whether a kernel rounds to bf16 only as it stores a result, or on the way too.
  enum class Rounding { Once, Several };

  static constexpr int64_t seq_len = 37;
  static constexpr int64_t tokens = 2 * seq_len;

  /// In the working dtype, unless another is given.
  at::Tensor draw(at::IntArrayRef shape, std::optional<at::ScalarType> dtype = {}, double spread = 1) {
    return at::randn(shape, generator_, at::kFloat).mul_(spread).to(dtype.value_or(working_)).to(device_);
  }

  void compare(const char* name, const Tensors& operands, Rounding rounding, const Trial& trial) const {
    Tensors copies;
    Tensors exact;
    for (const at::Tensor& operand : operands) {
      copies.push_back(operand.clone());
      exact.push_back(operand.to(at::kDouble));
    }
    const Tensors wanted = trial(plain_, exact);
    try {
      const Tensors results = trial(kernels_, copies);
      for (size_t i = 0; i < wanted.size(); ++i) require_close(results.at(i), wanted[i], rounding);
    } catch (const c10::Error& error) {
      reject(name, error.what_without_backtrace());
    } catch (const std::exception& error) {
      reject(name, error.what());
    }
  }

  /// A result may be off by 64 units of fp32, of itself or of a typical value, and by its roundings to bf16.
  static void require_close(const at::Tensor& result, const at::Tensor& wanted, Rounding rounding) {
    const at::Tensor got = result.cpu().to(at::kDouble).flatten();
    const at::Tensor right = wanted.cpu().to(at::kDouble).flatten();
    const at::Tensor size = right.abs() + right.square().mean().sqrt();
    const at::Tensor allowed = size * (rounding == Rounding::Several ? 0x1p-6 : 64 * 0x1p-23) +
                               right.abs() * (result.scalar_type() == at::kBFloat16 ? 0x1p-8 : 0);
    const at::Tensor wrong = (got - right).abs().le(allowed).logical_not().nonzero();
    if (wrong.numel() == 0) return;
    const auto first = wrong[0].item<int64_t>();
    fail("{} of {} values differ from the plain form's; value {} is {:g}, not {:g}", wrong.numel(), right.numel(),
         first, got[first].item<double>(), right[first].item<double>());
  }

  [[noreturn]] void reject(const char* name, const char* why) const {
    fail("the fused kernel {} failed its check on {} in {}: {}. Add --set kernels=plain to run without fused kernels",
         name, device_.str(), working_ == at::kFloat ? "fp32" : "bf16", why);
  }

  const Kernels& kernels_;
  const Kernels plain_;
  at::Device device_;
  at::ScalarType working_;
  int64_t width_;
  at::Generator generator_ = at::detail::createCPUGenerator(0);
};

}  // namespace

void check_kernels(const Kernels& kernels, at::Device device, at::ScalarType working) {
  // A GPU moves rows of the first width in packs, and those of the second value by value.
  for (const int64_t width : {24, 13}) {
    Checker checker(kernels, device, working, width);
    checker.check_products();
    checker.check_norm(at::kFloat);
    if (working != at::kFloat) checker.check_norm(working);
    checker.check_rope();
    checker.check_attention();
    checker.check_attention_in_parts();
    checker.check_swiglu();
    checker.check_cross_entropy();
    checker.check_mask();
    checker.check_squares();
  }
}

}  // namespace isograd::kernels
