#include "reference/muon.hpp"

#include "reference/layers.hpp"

namespace isograd::reference {

at::Tensor orthogonalise(const at::Tensor& direction, Precision precision) {
  const at::ScalarType dtype = dtypes_of(precision).working;
  const bool is_tall = direction.size(0) > direction.size(1);
  at::Tensor x = (is_tall ? direction.t() : direction).to(dtype);
  x = x / at::linalg_vector_norm(x.to(at::kDouble)).clamp_min(1e-7);
  const at::ScalarType sum = multiplies_through_fp32(x) ? at::kFloat : dtype;
  const auto addmm = [&](const at::Tensor& base, double beta, const at::Tensor& a, const at::Tensor& b, double alpha) {
    return at::addmm(base.to(sum), a.to(sum), b.to(sum), beta, alpha).to(dtype);
  };
  for (int round = 0; round < 5; ++round) {
    const at::Tensor gram = reference::matmul(x, x.t());
    x = addmm(x, 3.4445, addmm(gram, -4.7750, gram, gram, 2.0315), x, 1);
  }
  const double gain = 0.2 * std::sqrt(static_cast<double>(std::max(x.size(0), x.size(1))));
  return (is_tall ? x.t() : x).to(direction.scalar_type()).mul(gain).contiguous();
}

}  // namespace isograd::reference
