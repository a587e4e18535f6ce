#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace isograd {

/// Samples one GPU's utilisation through NVML, from construction to finish(). NVML counts the time in which any
/// kernel ran, so a rank that waits in NCCL reads as busy.
class GpuUtilisation {
 public:
  struct Result {
    std::optional<double> share;
    std::string why_none;
  };

  /// A reading averages over up to `window_seconds` before it, so those of the first window are dropped.
  explicit GpuUtilisation(const std::string& uuid, const std::string& library = "libnvidia-ml.so.1",
                          double window_seconds = 1);
  GpuUtilisation(const GpuUtilisation&) = delete;
  GpuUtilisation& operator=(const GpuUtilisation&) = delete;
  ~GpuUtilisation() { finish(); }

  Result finish();

 private:
  void sample(const std::function<double()>& read, double window_seconds);

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  double sum_ = 0;
  int samples_ = 0;
  std::string why_none_;
  std::thread thread_;
};

}  // namespace isograd
