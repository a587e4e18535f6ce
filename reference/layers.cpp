#include "reference/layers.hpp"

namespace isograd::reference {
namespace {

/// bf16 hardware multiplies exactly, sums in fp32 and rounds once. Most CPUs lack it, and LibTorch's fallback is up
/// to 60 times slower than doing the same through fp32.
bool widens(const at::Tensor& tensor) { return tensor.is_cpu() && tensor.scalar_type() == at::kBFloat16; }

}  // namespace

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b) {
  return widens(a) ? at::mm(a.to(at::kFloat), b.to(at::kFloat)).to(at::kBFloat16) : at::mm(a, b);
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const at::ScalarType dtype = x.scalar_type();
  if (!bias.defined()) return reference::matmul(x, weight.to(dtype).t());
  const at::ScalarType sum = widens(x) ? at::kFloat : dtype;
  return at::addmm(bias.to(dtype).to(sum), x.to(sum), weight.to(dtype).to(sum).t()).to(dtype);
}

at::Tensor rope_angles(const ModelDims& dims, int64_t seq_len) {
  const at::Tensor frequencies = at::tensor(dims.rope.frequencies(dims.head_dim(), seq_len), at::kDouble);
  return at::outer(at::arange(seq_len, at::kDouble), frequencies).unsqueeze(1);
}

Core::Core(const ModelDims& dims, int64_t seq_len, const at::TensorOptions& master) : dims_(dims), seq_len_(seq_len) {
  if (!dims.is_llama()) return;
  const at::Tensor angles = rope_angles(dims, seq_len);
  cos_ = at::cat({angles.cos(), angles.cos()}, -1).mul_(dims.rope.gain).to(master);
  sin_ = at::cat({-angles.sin(), angles.sin()}, -1).mul_(dims.rope.gain).to(master);
}

at::Tensor Core::operator()(SegmentKind kind, const std::vector<at::Tensor>& inputs) const {
  if (kind == SegmentKind::Attention) return attention(rotate(inputs[0]), rotate(inputs[1]), inputs[2]);
  return dims_.is_llama() ? at::silu(inputs[0]) * inputs[1] : at::gelu(inputs[0], "tanh");
}

/// RoPE: feature i of a head turns with feature i + head_dim / 2.
at::Tensor Core::rotate(const at::Tensor& x) const {
  if (!cos_.defined()) return x;
  const at::Tensor wide = heads_of(x).to(cos_.scalar_type());
  return at::addcmul(wide * cos_, wide.roll(dims_.head_dim() / 2, -1), sin_).to(x.scalar_type()).view(x.sizes());
}

at::Tensor Core::attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) const {
  const at::Tensor mixed = at::scaled_dot_product_attention(
      heads_of(q).transpose(1, 2), heads_of(k).transpose(1, 2), heads_of(v).transpose(1, 2), /*attn_mask=*/{},
      /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{}, /*enable_gqa=*/k.size(1) != q.size(1));
  return mixed.transpose(1, 2).reshape(q.sizes());
}

}  // namespace isograd::reference
