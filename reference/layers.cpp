#include "reference/layers.hpp"

#include <ATen/SDPBackend.h>

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

namespace isograd::reference {
namespace {

bool cpu_has_bf16() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") != 0;
#elif defined(HWCAP2_BF16)
  return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
#else
  return false;
#endif
}

/// On CUDA, the only fused kernel for fp32 does not take grouped queries. The math kernel keeps all the scores.
bool falls_to_math(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  return (q.is_cuda() || q.is_cpu()) &&
         at::_fused_sdp_choice(q, k, v, /*attn_mask=*/{}, /*dropout_p=*/0, /*is_causal=*/true, /*scale=*/{},
                               /*enable_gqa=*/true) == static_cast<int64_t>(at::SDPBackend::math);
}

}  // namespace

bool multiplies_through_fp32(const at::Tensor& factor) {
  // LibTorch reaches the instructions through oneDNN.
  static const bool native = cpu_has_bf16() && at::hasMKLDNN();
  return factor.is_cpu() && (factor.scalar_type() == at::kHalf || (!native && factor.scalar_type() == at::kBFloat16));
}

at::Tensor matmul(const at::Tensor& a, const at::Tensor& b) {
  return multiplies_through_fp32(a) ? at::mm(a.to(at::kFloat), b.to(at::kFloat)).to(a.scalar_type()) : at::mm(a, b);
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  const at::ScalarType dtype = x.scalar_type();
  if (!bias.defined()) return reference::matmul(x, weight.to(dtype).t());
  const at::ScalarType sum = multiplies_through_fp32(x) ? at::kFloat : dtype;
  return at::addmm(bias.to(dtype).to(sum), x.to(sum), weight.to(dtype).to(sum).t()).to(dtype);
}

at::Tensor rope_angles(const ModelDims& dims, int64_t seq_len) {
  const at::Tensor frequencies = at::tensor(dims.rope.frequencies(dims.head_dim(), seq_len), at::kDouble);
  return at::outer(at::arange(seq_len, at::kDouble), frequencies).unsqueeze(1);
}

at::Tensor choose_experts(const ModelDims& dims, const at::Tensor& logits, int layer, int step) {
  return std::get<1>(logits.narrow(1, 0, dims.open_experts(layer, step)).topk(dims.experts.top_k, 1));
}

at::Tensor expert_weights(const ModelDims& dims, const at::Tensor& logits, const at::Tensor& chosen) {
  return dims.experts.normalised ? logits.gather(1, chosen).softmax(1) : logits.softmax(1).gather(1, chosen);
}

at::Tensor causal_attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                            int64_t head_dim, const at::Tensor& starts) {
  std::optional<at::Tensor> mask;
  if (starts.defined()) mask = at::arange(seq_len, starts.options()).ge(starts.unsqueeze(2)).tril().unsqueeze(1);
  const auto heads_of = [&](const at::Tensor& x) { return x.view({x.size(0) / seq_len, seq_len, -1, head_dim}); };
  const at::Tensor queries = heads_of(q).transpose(1, 2);
  at::Tensor keys = heads_of(k).transpose(1, 2);
  at::Tensor values = heads_of(v).transpose(1, 2);
  if (const int64_t readers = q.size(1) / k.size(1); readers > 1 && falls_to_math(queries, keys, values)) {
    const auto repeated = [&](const at::Tensor& x) {
      return heads_of(x).unsqueeze(3).expand({-1, -1, -1, readers, -1}).contiguous().flatten(2, 3).transpose(1, 2);
    };
    keys = repeated(k);
    values = repeated(v);
  }
  const at::Tensor mixed =
      at::scaled_dot_product_attention(queries, keys, values, mask, /*dropout_p=*/0, /*is_causal=*/!mask,
                                       /*scale=*/{}, /*enable_gqa=*/keys.size(1) != queries.size(1));
  return mixed.transpose(1, 2).reshape(q.sizes());
}

Core::Core(const ModelDims& dims, int64_t seq_len, const at::TensorOptions& master) : dims_(dims) {
  if (!dims.is_llama()) return;
  const at::Tensor angles = rope_angles(dims, seq_len);
  cos_ = at::cat({angles.cos(), angles.cos()}, -1).mul_(dims.rope.gain).to(master);
  sin_ = at::cat({-angles.sin(), angles.sin()}, -1).mul_(dims.rope.gain).to(master);
}

at::Tensor Core::activate(const std::vector<at::Tensor>& inputs) {
  return inputs.size() == 2 ? at::silu(inputs[0]) * inputs[1] : at::gelu(inputs[0], "tanh");
}

/// Feature i of a head turns with feature i + head_dim / 2.
at::Tensor Core::rotate(const at::Tensor& x, const at::Tensor& positions) const {
  if (!cos_.defined()) return x;
  const at::Tensor wide = x.view({x.size(0), -1, dims_.head_dim()}).to(cos_.scalar_type());
  return at::addcmul(wide * cos_.index_select(0, positions), wide.roll(dims_.head_dim() / 2, -1),
                     sin_.index_select(0, positions))
      .to(x.scalar_type())
      .view(x.sizes());
}

}  // namespace isograd::reference
