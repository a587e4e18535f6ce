#pragma once

#include "harness/kernels/kernels.hpp"

namespace isograd::kernels::cpu {

/// Whether this LibTorch has oneDNN.
bool has_onednn();
/// LibTorch's own fp32 products are MKL's, which uses no AVX-512 on AMD's CPUs. There, oneDNN's are twice as fast.
bool prefers_onednn(const at::Tensor& a, const at::Tensor& b);
/// All in fp32.
void multiply_by_onednn(const at::Tensor& result, Kernels::Into into, const at::Tensor& a, const at::Tensor& b);

}  // namespace isograd::kernels::cpu
