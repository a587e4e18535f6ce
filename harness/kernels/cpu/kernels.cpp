#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "harness/kernels/cpu/onednn.hpp"
#include "harness/kernels/fused.hpp"
#include "reference/layers.hpp"

namespace isograd::kernels {
namespace {

/// Cuts `count` items of `size` values each among the rank's threads. at::parallel_for is a template that would need
/// this program to be built with LibTorch's own OpenMP, so an iterator over a dummy tensor starts the threads.
void in_parallel(int64_t count, int64_t size, const std::function<void(Range)>& work) {
  const int64_t grain = std::max<int64_t>(1, at::internal::GRAIN_SIZE / std::max<int64_t>(size, 1));
  if (count <= grain || at::get_num_threads() == 1) {
    work({0, count});
    return;
  }
  const at::Tensor items = at::empty({count}, at::kByte);
  const auto* origin = static_cast<const char*>(items.data_ptr());
  at::TensorIterator iterator = at::TensorIterator::borrowing_nullary_op(items);
  iterator.for_each([&](char** data, const int64_t* /*strides*/, int64_t length,
                        int64_t /*outer*/) { work({*data - origin, *data - origin + length}); },
                    grain);
}

/// Calls `work(index, part)` for each part of a fixed length, so that sums do not depend on the number of threads.
void in_parts(int64_t count, int64_t length, int64_t size, const std::function<void(int64_t, Range)>& work) {
  in_parallel(round_up(count, length) / length, length * size, [&](Range parts) {
    for (int64_t i = parts.begin; i < parts.end; ++i) work(i, {i * length, std::min(count, (i + 1) * length)});
  });
}

class CpuKernels : public LoopKernels {
 public:
  explicit CpuKernels(cpu::Vectors vectors) : vectors_(vectors) {}

  /// Without bf16 instructions, the sum stays in fp32 until it is stored, and a large `b` is widened in slices.
  void multiply(const at::Tensor& result, Into into, const at::Tensor& a, const at::Tensor& b) const override {
    if (result.scalar_type() == at::kFloat && cpu::prefers_onednn(a, b)) {
      cpu::multiply_by_onednn(result, into, a, b.to(at::kFloat));
      return;
    }
    if (!reference::multiplies_through_fp32(a)) {
      Kernels::multiply(result, into, a, b);
      return;
    }
    const bool adds = into == Into::Add;
    const bool direct = adds || result.scalar_type() == at::kFloat;
    const at::Tensor sum = direct ? result.to(at::kFloat) : at::empty(result.sizes(), at::kFloat);
    const at::Tensor wide = a.to(at::kFloat);
    const int dim = b.size(0) > b.size(1) ? 0 : 1;
    const int64_t step = std::max<int64_t>(1024, (1 << 22) / b.size(1 - dim));
    for (int64_t first = 0; first < b.size(dim); first += step) {
      const at::Tensor slice = b.slice(dim, first, first + step).to(at::kBFloat16).to(at::kFloat);
      if (dim == 0) {
        sum.addmm_(wide.slice(1, first, first + step), slice, /*beta=*/adds || first > 0 ? 1 : 0);
      } else {
        sum.slice(1, first, first + step).addmm_(wide, slice, /*beta=*/adds ? 1 : 0);
      }
    }
    result.copy_(sum);
  }

  Normed rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon, at::ScalarType dtype) const override {
    Normed normed{at::empty(x.sizes(), dtype), at::empty({x.size(0), 1}, at::kFloat)};
    with_element_type(x, [&]<class T>(T) {
      with_element_type(normed.output, [&]<class Output>(Output) {
        const cpu::RmsNorm<T, Output> norm{x.size(1),
                                           matrix_of<T>(x),
                                           matrix_of<T>(weight).data,
                                           static_cast<float>(epsilon),
                                           matrix_of<Output>(normed.output),
                                           normed.inverse_std.data_ptr<float>()};
        in_parallel(x.size(0), x.size(1), [&](Range rows) { norm.run(vectors_, rows); });
      });
    });
    return normed;
  }

  at::Tensor rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& inverse_std, const at::Tensor& skip,
                               const at::Tensor& of_weight) const override {
    constexpr int64_t rows_a_part = 16;
    const at::Tensor parts = at::empty({round_up(x.size(0), rows_a_part) / rows_a_part, x.size(1)}, at::kFloat);
    const Matrix<float> sums = matrix_of<float>(parts);
    with_element_type(x, [&]<class T>(T) {
      const cpu::RmsNormBackward<T> norm{x.size(1),
                                         matrix_of<T>(x),
                                         matrix_of<T>(weight).data,
                                         inverse_std.data_ptr<float>(),
                                         matrix_of<T>(gradient),
                                         matrix_of<T>(skip)};
      in_parts(x.size(0), rows_a_part, x.size(1),
               [&](int64_t i, Range rows) { norm.run(vectors_, rows, sums.row(i)); });
    });
    if (of_weight.defined()) of_weight.add_(parts.sum(0));
    return gradient;
  }

  Attended attention(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v, int64_t seq_len,
                     int64_t head_dim) const override {
    Attended attended{at::empty(q.sizes(), q.options()), {}};
    const int64_t kv_heads = k.size(1) / head_dim;
    const int64_t groups = q.size(0) / seq_len * kv_heads;
    const int64_t scores = seq_len * seq_len * q.size(1) / k.size(1);
    with_element_type(q, [&]<class T>(T) {
      const cpu::Attention<T> problem{seq_len,         q.size(1) / head_dim, kv_heads,       head_dim,
                                      matrix_of<T>(q), matrix_of<T>(k),      matrix_of<T>(v)};
      const Matrix<T> output = matrix_of<T>(attended.output);
      in_parallel(groups, scores, [&](Range some) { problem.forward(vectors_, some, output); });
      attended.backward = [=, vectors = vectors_, inputs = std::vector{q, k, v}](const at::Tensor& gradient) {
        const Matrix<T> of_output = matrix_of<T>(gradient);
        in_parallel(groups, scores, [&](Range some) { problem.backward(vectors, some, of_output); });
        return inputs;
      };
    });
    return attended;
  }

  void attend(const Softmax& running, const KeyPart& part) const override {
    for_each_group(running, part, [&](const cpu::AttentionPart& problem, Range groups) {
      problem.forward(vectors_, groups, matrix_of<float>(running.output));
    });
  }

  void attend_backward(const PartGradients& sums, const KeyPart& part, const Softmax& whole, const at::Tensor& gradient,
                       const at::Tensor& means) const override {
    const cpu::AttentionPart::Backward tensors{matrix_of<float>(gradient), matrix_of<float>(means),
                                               matrix_of<float>(sums.q), matrix_of<float>(sums.k),
                                               matrix_of<float>(sums.v)};
    for_each_group(whole, part, [&](const cpu::AttentionPart& problem, Range groups) {
      problem.backward(vectors_, groups, tensors);
    });
  }

  /// LibTorch's foreach norm takes one tensor at a time on a CPU, and loses tens of rounding units in fp32.
  at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) const override {
    constexpr int64_t length = 1 << 16;
    double squares = 0;
    for (const at::Tensor& tensor : tensors) {
      const float* values = matrix_of<float>(tensor).data;
      std::vector<double> parts(round_up(tensor.numel(), length) / length);
      in_parts(tensor.numel(), length, 1, [&](int64_t i, Range part) {
        parts[i] = cpu::sum_of_squares(vectors_, values + part.begin, part.size());
      });
      squares = std::accumulate(parts.begin(), parts.end(), squares);
    }
    return at::scalar_tensor(squares, at::kDouble);
  }

 private:
  static void for_each_group(const Softmax& softmax, const KeyPart& part,
                             const std::function<void(const cpu::AttentionPart&, Range)>& work) {
    const int64_t heads = part.q.size(1) / part.head_dim;
    const int64_t kv_heads = part.k.size(1) / part.head_dim;
    const cpu::AttentionPart problem{{part.length, heads, kv_heads, part.head_dim, matrix_of<float>(part.q),
                                      matrix_of<float>(part.k), matrix_of<float>(part.v)},
                                     part.visible.data_ptr<int32_t>(),
                                     matrix_of<float>(softmax.largest),
                                     matrix_of<float>(softmax.sums)};
    in_parallel(part.q.size(0) / part.length * kv_heads, part.length * part.length * heads / kv_heads,
                [&](Range groups) { work(problem, groups); });
  }

  void run(const Loop& loop, at::Device /*device*/) const override {
    const Extent extent = std::visit([](const auto& one) { return one.extent; }, loop);
    in_parallel(extent.rows, extent.columns, [&](Range rows) { cpu::run(vectors_, loop, rows); });
  }

  cpu::Vectors vectors_;
};

}  // namespace

std::unique_ptr<Kernels> make_cpu_kernels(cpu::Vectors vectors) { return std::make_unique<CpuKernels>(vectors); }

}  // namespace isograd::kernels
