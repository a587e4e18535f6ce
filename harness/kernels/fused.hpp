#pragma once

#include "harness/kernels/cpu/loops.hpp"
#include "harness/kernels/kernels.hpp"
#include "harness/support/error.hpp"

namespace isograd::kernels {

/// The kernels whose arithmetic CPUs and GPUs share, in fp32 and bf16. A subclass says how to run a loop.
class LoopKernels : public Kernels {
 public:
  void rotate(const at::Tensor& to, const at::Tensor& from, const at::Tensor& cos, const at::Tensor& sin,
              int direction) const override;
  at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) const override;
  at::Tensor swiglu_backward(const at::Tensor& gate, const at::Tensor& up, const at::Tensor& gradient) const override;
  at::Tensor sum_exponentials(const at::Tensor& logits, const at::Tensor& largest) const override;
  void logit_gradients(const at::Tensor& logits, const at::Tensor& largest, const at::Tensor& sums,
                       const at::Tensor& weights, const at::Tensor& targets) const override;
  at::Tensor dropout_mask(uint64_t seed, double rate, const reference::MaskBlock& block,
                          at::Device device) const override;

 protected:
  virtual void run(const Loop& loop, at::Device device) const = 0;
};

std::unique_ptr<Kernels> make_cpu_kernels(cpu::Vectors vectors);
/// Throws if the build has none.
std::unique_ptr<Kernels> make_cuda_kernels();

/// Calls `visit(T{})`, where T is float or Bf16 as the tensor's values are.
template <class Visit>
void with_element_type(const at::Tensor& tensor, Visit visit) {
  tensor.scalar_type() == at::kBFloat16 ? visit(Bf16{}) : visit(float{});
}

/// The memory of a tensor of one or two dims. Its data is null if the tensor is undefined.
template <class T>
Matrix<T> matrix_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {nullptr, 0};
  const at::ScalarType dtype = std::is_same_v<T, Bf16> ? at::kBFloat16 : at::kFloat;
  if (tensor.scalar_type() != dtype || (tensor.size(-1) > 1 && tensor.stride(-1) != 1))
    fail("a fused kernel needs contiguous rows of {}, but got {} with strides [{}]", at::toString(dtype),
         at::toString(tensor.scalar_type()), join(tensor.strides()));
  return {static_cast<T*>(tensor.data_ptr()), tensor.stride(0)};
}

}  // namespace isograd::kernels
