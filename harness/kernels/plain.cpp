#include <ATen/OpMathType.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness/kernels/kernels.hpp"
#include "reference/layers.hpp"

namespace isograd::kernels {
namespace {

at::Tensor widened(const at::Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

}  // namespace

void Kernels::multiply(const at::Tensor& result, Into into, const at::Tensor& a, const at::Tensor& b) const {
  const at::Tensor rounded = b.to(a.scalar_type());
  if (result.scalar_type() == a.scalar_type() && !reference::multiplies_through_fp32(a)) {
    result.addmm_(a, rounded, /*beta=*/into == Into::Add ? 1 : 0);
  } else if (into == Into::Add) {
    result.add_(reference::matmul(a, rounded));
  } else {
    result.copy_(reference::matmul(a, rounded));
  }
}

at::Tensor Kernels::product(const at::Tensor& a, const at::Tensor& b, at::ScalarType dtype) const {
  at::Tensor result = at::empty({a.size(0), b.size(1)}, a.options().dtype(dtype));
  multiply(result, Into::Set, a, b);
  return result;
}

Kernels::Normed Kernels::rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon,
                                  at::ScalarType dtype) const {
  const at::Tensor wide = widened(x);
  const at::Tensor inverse_std = (wide * wide).mean(-1, /*keepdim=*/true).add_(epsilon).rsqrt_();
  return {(wide * inverse_std).mul_(weight).to(dtype), inverse_std};
}

at::Tensor Kernels::rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                                      const at::Tensor& inverse_std, const at::Tensor& skip,
                                      const at::Tensor& of_weight) const {
  const at::Tensor unit = x * inverse_std;
  const at::Tensor product = gradient * unit;
  if (of_weight.defined()) of_weight.add_(product.sum(0));
  const at::Tensor along_input = product.mul_(weight).mean(-1, /*keepdim=*/true);
  const at::Tensor of_x = widened(gradient).mul_(weight).addcmul_(unit, along_input, -1).mul_(inverse_std);
  return (skip.defined() ? of_x.add_(skip) : of_x).to(x.scalar_type());
}

void Kernels::rotate(const at::Tensor& to, const at::Tensor& from, const at::Tensor& cos, const at::Tensor& sin,
                     int direction) const {
  const auto halves_of = [&](const at::Tensor& x) {
    return x.view({x.size(0) / cos.size(0), cos.size(0), -1, 2, cos.size(1)}).unbind(3);
  };
  const std::vector<at::Tensor> source = halves_of(from);
  const std::vector<at::Tensor> target = halves_of(to);
  // The tables are in the wider dtype, so each result is rounded once.
  const at::Tensor first = at::addcmul(source[0] * cos.unsqueeze(1), source[1], sin.unsqueeze(1), -direction);
  target[1].copy_(at::addcmul(source[1] * cos.unsqueeze(1), source[0], sin.unsqueeze(1), direction));
  target[0].copy_(first);
}

Kernels::Attended Kernels::attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                                     int64_t head_dim) const {
  const c10::AutoGradMode differentiable(true);
  std::vector<at::Tensor> leaves = {q.detach(), k.detach(), v.detach()};
  for (const at::Tensor& leaf : leaves) leaf.requires_grad_();
  const at::Tensor output = reference::causal_attention(leaves[0], leaves[1], leaves[2], seq_len, head_dim);
  return {output.detach(), [output, leaves](const at::Tensor& gradient) {
            std::vector<at::Tensor> gradients = torch::autograd::grad({output}, leaves, {gradient});
            for (at::Tensor& one : gradients) one = one.contiguous();
            return gradients;
          }};
}

at::Tensor Kernels::swiglu(const at::Tensor& gate, const at::Tensor& up) const { return at::silu(gate).mul_(up); }

at::Tensor Kernels::swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& gradient) const {
  const at::Tensor active = at::silu(gate);
  at::Tensor hidden = active * up;
  gate.copy_(at::silu_backward(up.mul_(gradient), gate));
  up.copy_(active.mul_(gradient));
  return hidden;
}

at::Tensor Kernels::sum_exponentials(const at::Tensor& logits, const at::Tensor& largest) const {
  return (logits - largest).exp_().sum(1, /*keepdim=*/true);
}

void Kernels::logit_gradients(const at::Tensor& logits, const at::Tensor& largest, const at::Tensor& sums,
                              const at::Tensor& weights, const at::Tensor& targets) const {
  const at::Tensor gradients = widened(logits).sub_(largest).exp_().mul_(weights / sums);
  const at::Tensor columns = targets.clamp(0, logits.size(1) - 1);
  gradients.scatter_(1, columns, gradients.gather(1, columns) - weights * columns.eq(targets));
  logits.copy_(gradients);
}

at::Tensor Kernels::dropout_mask(uint64_t seed, double rate, const reference::MaskBlock& block,
                                 at::Device device) const {
  return reference::dropout_mask(seed, rate, block).to(device);
}

at::Tensor Kernels::sum_of_squares(const std::vector<at::Tensor>& tensors) const {
  at::Tensor squares = at::zeros({}, tensors.front().options().dtype(at::kDouble));
  for (const at::Tensor& tensor : tensors) {
    // norm() and dot() lose tens of rounding units in fp32 on a CPU; sum() does not. Slices bound the scratch.
    for (const at::Tensor& slice : tensor.split(1 << 22)) squares.add_((slice * slice).sum());
  }
  return squares;
}

}  // namespace isograd::kernels
