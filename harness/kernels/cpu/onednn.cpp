#include "harness/kernels/cpu/onednn.hpp"

#include <ATen/core/dispatch/Dispatcher.h>

namespace isograd::kernels::cpu {
namespace {

/// LibTorch has no other way to its oneDNN for plain fp32 tensors. It gives input @ weight.T.
const std::optional<c10::OperatorHandle>& linear_operator() {
  static const std::optional<c10::OperatorHandle> handle =
      c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  return handle;
}

bool is_amd_with_avx512() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

}  // namespace

bool has_onednn() { return linear_operator().has_value(); }

bool prefers_onednn(const at::Tensor& a, const at::Tensor& b) {
  // A smaller product costs more to set up than it gains.
  constexpr int64_t least_terms = 1 << 22;
  return a.scalar_type() == at::kFloat && a.numel() * b.size(1) >= least_terms && is_amd_with_avx512() && has_onednn();
}

void multiply_by_onednn(const at::Tensor& result, Kernels::Into into, const at::Tensor& a, const at::Tensor& b) {
  // The operator makes a new tensor, which tiles keep small. Over longer sums it rounds twice as much as MKL does.
  constexpr int64_t tile = 1024;
  const c10::OperatorHandle linear = linear_operator().value();  // NOLINT(bugprone-unchecked-optional-access)
  for (int64_t term = 0; term < b.size(0); term += tile) {
    for (int64_t column = 0; column < b.size(1); column += tile) {
      at::Tensor weight = b.slice(0, term, term + tile).slice(1, column, column + tile).t();
      // With gaps between its rows, oneDNN would take a slow path.
      if (!weight.is_non_overlapping_and_dense()) weight = weight.clone(at::MemoryFormat::Preserve);
      for (int64_t row = 0; row < a.size(0); row += tile) {
        const at::Tensor input = a.slice(0, row, row + tile).slice(1, term, term + tile);
        torch::jit::Stack stack = {input, weight, c10::IValue(), "none", c10::List<std::optional<at::Scalar>>(), ""};
        linear.callBoxed(stack);
        const at::Tensor part = result.slice(0, row, row + tile).slice(1, column, column + tile);
        const at::Tensor& product = stack.front().toTensor();
        into == Kernels::Into::Add || term > 0 ? part.add_(product) : part.copy_(product);
      }
    }
  }
}

}  // namespace isograd::kernels::cpu
