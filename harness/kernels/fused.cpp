#include "harness/kernels/fused.hpp"

#include <mutex>

namespace isograd::kernels {
namespace {

Extent extent_of(const at::Tensor& tensor) { return {tensor.size(0), tensor.size(1)}; }

template <class T = float>
T* per_token(const at::Tensor& tensor) {
  if (!tensor.is_contiguous()) fail("a fused kernel needs its per-token values to be contiguous");
  return tensor.data_ptr<T>();
}

}  // namespace

void LoopKernels::rotate(const at::Tensor& to, const at::Tensor& from, const at::Tensor& cos, const at::Tensor& sin,
                         int direction) const {
  const int64_t half = cos.size(1);
  const int64_t heads = from.size(1) / (2 * half);
  with_element_type(from, [&]<class T>(T) {
    run(Rotate<T>{{from.size(0) * heads, half},
                  matrix_of<T>(from),
                  matrix_of<T>(to),
                  matrix_of<float>(cos),
                  matrix_of<float>(sin),
                  static_cast<float>(direction),
                  static_cast<uint32_t>(heads),
                  static_cast<uint32_t>(cos.size(0))},
        from.device());
  });
}

at::Tensor LoopKernels::swiglu(const at::Tensor& gate, const at::Tensor& up) const {
  at::Tensor hidden = at::empty(gate.sizes(), gate.options());
  with_element_type(gate, [&]<class T>(T) {
    run(Swiglu<T>{extent_of(gate), matrix_of<T>(gate), matrix_of<T>(up), matrix_of<T>(hidden)}, gate.device());
  });
  return hidden;
}

at::Tensor LoopKernels::swiglu_backward(const at::Tensor& gate, const at::Tensor& up,
                                        const at::Tensor& gradient) const {
  with_element_type(gate, [&]<class T>(T) {
    run(SwigluBackward<T>{extent_of(gate), matrix_of<T>(gate), matrix_of<T>(up), matrix_of<T>(gradient)},
        gate.device());
  });
  return gradient;
}

at::Tensor LoopKernels::sum_exponentials(const at::Tensor& logits, const at::Tensor& largest) const {
  at::Tensor sums = at::empty(largest.sizes(), largest.options());
  with_element_type(logits, [&]<class T>(T) {
    run(SumExponentials<T>{extent_of(logits), matrix_of<T>(logits), per_token(largest), per_token(sums)},
        logits.device());
  });
  return sums;
}

void LoopKernels::logit_gradients(const at::Tensor& logits, const at::Tensor& largest, const at::Tensor& sums,
                                  const at::Tensor& weights, const at::Tensor& targets) const {
  with_element_type(logits, [&]<class T>(T) {
    run(LogitGradients<T>{extent_of(logits), matrix_of<T>(logits), per_token(largest), per_token(sums),
                          per_token(weights), per_token<int64_t>(targets)},
        logits.device());
  });
}

at::Tensor LoopKernels::dropout_mask(uint64_t seed, double rate, const reference::MaskBlock& block,
                                     at::Device device) const {
  at::Tensor mask = at::empty({block.tokens.size(), block.columns.size()}, at::dtype(at::kBool).device(device));
  // Draws are multiples of 2^-24, so this compares as the rate does in fp64.
  const auto least = static_cast<float>(std::ceil(rate * 0x1p24) * 0x1p-24);
  run(DropoutMask{extent_of(mask),
                  {static_cast<uint8_t*>(mask.data_ptr()), mask.size(1)},
                  reference::dropout_stream(seed, block),
                  block.tokens.begin * block.width + block.columns.begin,
                  block.width,
                  least},
      device);
  return mask;
}

const Kernels& kernels_for(at::Device device, Precision precision, bool plain) {
  static const Kernels plain_forms;
  if (plain || precision == Precision::Fp64 || precision == Precision::Fp16 || !(device.is_cpu() || device.is_cuda()))
    return plain_forms;
  static std::mutex mutex;
  static std::map<std::pair<std::string, Precision>, std::unique_ptr<Kernels>> checked;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Kernels>& known = checked[{device.str(), precision}];
  if (!known) {
    std::unique_ptr<Kernels> made = device.is_cpu() ? make_cpu_kernels(cpu::widest_vectors()) : make_cuda_kernels();
    check_kernels(*made, device, reference::dtypes_of(precision).working);
    known = std::move(made);
  }
  return *known;
}

}  // namespace isograd::kernels
