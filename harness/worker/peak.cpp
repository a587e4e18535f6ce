#include "harness/worker/peak.hpp"

#include "harness/kernels/kernels.hpp"
#include "harness/measure/stopwatch.hpp"
#include "reference/layers.hpp"
#include "reference/precision.hpp"

namespace isograd {

double measure_peak_flops(at::Device device, Precision precision) {
  const auto options = at::dtype(reference::dtypes_of(precision).working).device(device);
  const kernels::Kernels& native = kernels::kernels_for(device, precision, false);
  Stopwatch watch(device);
  double best = 0;
  for (const int64_t size : device.is_cpu() ? Shape{256, 512, 1024} : Shape{2048, 4096, 8192}) {
    const at::Tensor a = at::randn({size, size}, options);
    const at::Tensor b = at::randn({size, size}, options);
    const at::Tensor result = at::empty_like(a);
    double spent = 0;
    for (int attempt = 0; attempt < 6 || spent < 0.3; ++attempt) {
      const at::Tensor right = attempt % 2 == 0 ? b : b.t();
      watch.start();
      // The native engine's product may be another library's than LibTorch's own.
      if (attempt % 4 < 2) {
        reference::matmul(a, right);
      } else {
        native.multiply(result, kernels::Kernels::Into::Set, a, right);
      }
      watch.stop();
      const double seconds = watch.take().seconds;
      spent += seconds;
      best = std::max(best, 2 * std::pow(static_cast<double>(size), 3) / seconds);
    }
  }
  return best;
}

}  // namespace isograd
