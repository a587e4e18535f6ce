#include <ATen/OpMathType.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include "harness/kernels/kernels.hpp"
#include "harness/support/slices.hpp"
#include "reference/layers.hpp"

namespace isograd::kernels {
namespace {

at::Tensor widened(const at::Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

/// Some queries of a part, with each tensor as [sequences, key-value heads, their readers, tokens, features].
class QueryChunk {
 public:
  QueryChunk(const Kernels::KeyPart& part, Range queries)
      : scale(1 / std::sqrt(static_cast<double>(part.head_dim))), part_(part), queries_(queries) {}

  static std::vector<Range> all_of(const Kernels::KeyPart& part) {
    const int64_t scores_a_query = part.q.numel() / part.head_dim;
    return parts_of({0, part.length}, std::max<int64_t>(1, (1 << 25) / scores_a_query));
  }

  at::Tensor keys(const at::Tensor& x) const { return by_head(x, 1); }
  at::Tensor own(const at::Tensor& x) const {
    return by_head(x, part_.q.size(1) / part_.k.size(1)).narrow(3, queries_.begin, queries_.size());
  }
  at::Tensor scores() const {
    const at::Tensor visible =
        part_.visible.view({-1, 1, 1, part_.length, 2}).narrow(3, queries_.begin, queries_.size());
    const at::Tensor key = at::arange(part_.length, visible.options());
    return at::matmul(own(part_.q), keys(part_.k).mT())
        .masked_fill_(key.lt(visible.narrow(4, 0, 1)) | key.ge(visible.narrow(4, 1, 1)), -INFINITY);
  }

  double scale;

 private:
  at::Tensor by_head(const at::Tensor& x, int64_t readers) const {
    return x.view({x.size(0) / part_.length, part_.length, part_.k.size(1) / part_.head_dim, readers, -1})
        .permute({0, 2, 3, 1, 4});
  }

  const Kernels::KeyPart& part_;
  Range queries_;
};

}  // namespace

at::Tensor scaled_product(const reference::Quantised& a, const reference::Quantised& b) {
  // cuBLAS wants sizes that 16 divides, and both factors contiguous along the sum.
  const auto padded = [](const at::Tensor& x) {
    const at::Tensor bytes =
        at::zeros({round_up(x.size(0), 16), round_up(x.size(1), 16)}, x.options().dtype(at::kByte));
    bytes.narrow(0, 0, x.size(0)).narrow(1, 0, x.size(1)).copy_(x.view(at::kByte));
    return bytes.view(x.scalar_type());
  };
  return at::_scaled_mm(padded(a.values), padded(b.values.t()).t(), a.scale.reciprocal(), b.scale.reciprocal(),
                        /*bias=*/{}, /*scale_result=*/{}, at::kFloat)
      .narrow(0, 0, a.values.size(0))
      .narrow(1, 0, b.values.size(1))
      .contiguous();
}

at::Tensor Kernels::fp8_product(const reference::Quantised& a, const reference::Quantised& b) const {
  return at::mm(a.values.to(at::kFloat), b.values.to(at::kFloat)).div_(a.scale * b.scale);
}

void Kernels::attend(const Softmax& running, const KeyPart& part) const {
  for (const Range& queries : QueryChunk::all_of(part)) {
    const QueryChunk chunk(part, queries);
    const at::Tensor scores = chunk.scores();
    const at::Tensor largest = at::maximum(chunk.own(running.largest), scores.amax(4, /*keepdim=*/true));
    const at::Tensor kept = (chunk.own(running.largest) - largest).mul_(chunk.scale).exp_();
    scores.sub_(largest).mul_(chunk.scale).exp_();
    chunk.own(running.sums).mul_(kept).add_(scores.sum(4, /*keepdim=*/true));
    chunk.own(running.output).mul_(kept).add_(at::matmul(scores, chunk.keys(part.v)));
    chunk.own(running.largest).copy_(largest);
  }
}

void Kernels::attend_backward(const PartGradients& sums, const KeyPart& part, const Softmax& whole,
                              const at::Tensor& gradient, const at::Tensor& means) const {
  for (const Range& queries : QueryChunk::all_of(part)) {
    const QueryChunk chunk(part, queries);
    const at::Tensor probabilities =
        chunk.scores().sub_(chunk.own(whole.largest)).mul_(chunk.scale).exp_().div_(chunk.own(whole.sums));
    const at::Tensor of_scores =
        at::matmul(chunk.own(gradient), chunk.keys(part.v).mT()).sub_(chunk.own(means)).mul_(probabilities);
    chunk.keys(sums.v).add_(at::matmul(probabilities.mT(), chunk.own(gradient)).sum(2, /*keepdim=*/true));
    chunk.keys(sums.k).add_(at::matmul(of_scores.mT(), chunk.own(part.q)).sum(2, /*keepdim=*/true), chunk.scale);
    chunk.own(sums.q).add_(at::matmul(of_scores, chunk.keys(part.k)), chunk.scale);
  }
}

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
