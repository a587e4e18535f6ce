#include "harness/parallel/llama_ops.hpp"

#include <ATen/Parallel.h>

#include "harness/parallel/cpu_loops.hpp"
#include "reference/layers.hpp"

namespace isograd::llama {
namespace {

template <class... Tensors>
bool fuses(const Tensors&... tensors) {
  return ((tensors.is_cpu() && tensors.scalar_type() == at::kFloat && tensors.is_contiguous()) && ...) &&
         at::get_num_threads() == 1;
}

float* data(const at::Tensor& tensor) { return tensor.defined() ? tensor.data_ptr<float>() : nullptr; }

}  // namespace

std::pair<at::Tensor, at::Tensor> rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon) {
  if (!fuses(x, weight)) {
    const at::Tensor inverse_std = (x * x).mean(-1, /*keepdim=*/true).add_(epsilon).rsqrt_();
    return {(x * inverse_std).mul_(weight), inverse_std};
  }
  const at::Tensor output = at::empty_like(x);
  const at::Tensor inverse_std = at::empty({x.size(0), 1}, x.options());
  cpu::rms_norm(data(x), data(weight), static_cast<float>(epsilon), x.size(0), x.size(1), data(output),
                data(inverse_std));
  return {output, inverse_std};
}

at::Tensor rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                             const at::Tensor& inverse_std, const at::Tensor& of_weight) {
  if (fuses(gradient, x, weight)) {
    cpu::rms_norm_backward(data(gradient), data(x), data(weight), data(inverse_std), x.size(0), x.size(1),
                           data(of_weight));
    return gradient;
  }
  const at::Tensor unit = x * inverse_std;
  const at::Tensor product = gradient * unit;
  if (of_weight.defined()) of_weight.add_(product.sum(0));
  const at::Tensor along_input = product.mul_(weight).mean(-1, /*keepdim=*/true);
  return gradient.mul_(weight).addcmul_(unit, along_input, -1).mul_(inverse_std);
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  if (!fuses(gate, up)) return at::silu(gate).mul_(up);
  at::Tensor hidden = at::empty_like(gate);
  cpu::swiglu(data(gate), data(up), gate.numel(), data(hidden));
  return hidden;
}

at::Tensor swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& gradient) {
  if (fuses(gate, up, gradient)) {
    cpu::swiglu_backward(data(gate), data(up), data(gradient), gate.numel());
    return gradient;
  }
  const at::Tensor active = at::silu(gate);
  at::Tensor hidden = active * up;
  gate.copy_(at::silu_backward(up.mul_(gradient), gate));
  up.copy_(active.mul_(gradient));
  return hidden;
}

Rope::Rope(const ModelDims& dims, int64_t seq_len, const at::TensorOptions& master) {
  if (!dims.is_llama()) return;
  const at::Tensor angles = reference::rope_angles(dims, seq_len);
  cos_ = angles.cos().mul_(dims.rope.gain).to(master);
  sin_ = angles.sin().mul_(dims.rope.gain).to(master);
}

void Rope::rotate(const at::Tensor& x, int direction) const {
  if (!cos_.defined()) return;
  const int64_t half = cos_.size(2);
  const int64_t heads = x.size(1) / (2 * half);
  if (fuses(x)) {
    cpu::rotate(data(x), data(cos_), data(sin_), static_cast<float>(direction), x.size(0), cos_.size(0), heads, half);
    return;
  }
  const std::vector<at::Tensor> halves = x.view({-1, cos_.size(0), heads, 2, half}).unbind(3);
  // The tables are in the master dtype, so each result is rounded once.
  const at::Tensor first = at::addcmul(halves[0] * cos_, halves[1], sin_, -direction);
  halves[1].copy_(at::addcmul(halves[1] * cos_, halves[0], sin_, direction));
  halves[0].copy_(first);
}

}  // namespace isograd::llama
