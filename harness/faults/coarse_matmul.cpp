// A library that, once preloaded, makes every fp32 matrix product in the process round its factors to TF32's ten
// bits. It stands for a container that forces TF32: the ranks and the judge both get it, and neither is told.

#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/mm_ops.h>
#include <torch/library.h>

namespace {

at::Tensor coarse(const at::Tensor& tensor) {
  if (tensor.scalar_type() != at::kFloat) return tensor;
  constexpr int dropped = 1 << 13;
  return tensor.view(at::kInt).add(dropped / 2).bitwise_and_(-dropped).view(at::kFloat);
}

// Every call passes BackendSelect on its way to a device's kernel, and matrix products have nothing there.
c10::DispatchKeySet onwards(c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
}

at::Tensor mm(c10::DispatchKeySet keys, const at::Tensor& a, const at::Tensor& b) {
  return at::_ops::mm::redispatch(onwards(keys), coarse(a), coarse(b));
}

at::Tensor addmm(c10::DispatchKeySet keys, const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                 const at::Scalar& beta, const at::Scalar& alpha) {
  return at::_ops::addmm::redispatch(onwards(keys), sum, coarse(a), coarse(b), beta, alpha);
}

at::Tensor& addmm_in_place(c10::DispatchKeySet keys, at::Tensor& sum, const at::Tensor& a, const at::Tensor& b,
                           const at::Scalar& beta, const at::Scalar& alpha) {
  return at::_ops::addmm_::redispatch(onwards(keys), sum, coarse(a), coarse(b), beta, alpha);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("mm", mm);
  library.impl("addmm", addmm);
  library.impl("addmm_", addmm_in_place);
}
