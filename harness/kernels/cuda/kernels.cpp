#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "harness/kernels/cuda/launch.hpp"
#include "harness/kernels/fused.hpp"

namespace isograd::kernels {
namespace {

/// Attention keeps its plain form, which on CUDA is LibTorch's fused one.
class CudaKernels : public LoopKernels {
 public:
  /// cuBLAS can store a bf16 product in fp32, which saves a pass over it.
  void multiply(const at::Tensor& result, Into into, const at::Tensor& a, const at::Tensor& b) const override {
    if (into == Into::Add || result.scalar_type() == a.scalar_type()) {
      Kernels::multiply(result, into, a, b);
      return;
    }
    at::Tensor out = result;
    at::mm_out(out, a, b.to(a.scalar_type()), result.scalar_type());
  }

  at::Tensor fp8_product(const reference::Quantised& a, const reference::Quantised& b) const override {
    int major = 0;
    int minor = 0;
    const int device = static_cast<unsigned char>(a.values.device().index());
    if (cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) != cudaSuccess ||
        cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device) != cudaSuccess)
      fail("CUDA does not give the GPU's compute capability");
    return 10 * major + minor >= 89 ? scaled_product(a, b) : Kernels::fp8_product(a, b);
  }

  Normed rms_norm(const at::Tensor& x, const at::Tensor& weight, double epsilon, at::ScalarType dtype) const override {
    const auto [output, inverse_std] = at::_fused_rms_norm(x, weight.sizes(), weight, epsilon);
    return {output.to(dtype), inverse_std};
  }

  at::Tensor rms_norm_backward(const at::Tensor& gradient, const at::Tensor& x, const at::Tensor& weight,
                               const at::Tensor& inverse_std, const at::Tensor& skip,
                               const at::Tensor& of_weight) const override {
    const auto [of_x, of_gain] =
        at::_fused_rms_norm_backward(gradient, x, weight.sizes(), inverse_std, weight, {true, true});
    if (of_weight.defined()) of_weight.add_(of_gain);
    return skip.defined() ? of_x.add_(skip) : of_x;
  }

  at::Tensor sum_of_squares(const std::vector<at::Tensor>& tensors) const override {
    return at::stack(at::_foreach_norm(tensors, 2, at::kDouble)).square().sum();
  }

 private:
  void run(const Loop& loop, at::Device device) const override {
    const c10::cuda::CUDAGuard guard(device);
    const cudaError_t status = cuda::launch(loop, c10::cuda::getCurrentCUDAStream().stream());
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion)
      fail("{}; build with this GPU's number in CMAKE_CUDA_ARCHITECTURES", cudaGetErrorString(status));
    if (status != cudaSuccess) fail("CUDA could not start a kernel: {}", cudaGetErrorString(status));
  }
};

}  // namespace

std::unique_ptr<Kernels> make_cuda_kernels() { return std::make_unique<CudaKernels>(); }

}  // namespace isograd::kernels
