#include "harness/measure/gpu_utilisation.hpp"

#include <dlfcn.h>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

/// NVML comes with the driver, so it is loaded at run time. The few declarations needed are restated here.
class Nvml {
 public:
  explicit Nvml(const std::string& library) : handle_(dlopen(library.c_str(), RTLD_NOW)) {
    if (handle_ == nullptr) fail("NVML cannot be loaded: ", dlerror());
    call("nvmlInit_v2");
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    const int code = symbol<int(Arguments...)>(name)(arguments...);
    if (code != 0) fail(name, " answers ", quote(symbol<const char*(int)>("nvmlErrorString")(code)));
  }

 private:
  template <class Function>
  Function* symbol(const char* name) const {
    void* address = dlsym(handle_, name);
    if (address == nullptr) fail("NVML has no ", name);
    return reinterpret_cast<Function*>(address);
  }

  void* handle_;
};

std::function<double()> open_gauge(const std::string& uuid, const std::string& library) {
  const Nvml nvml(library);
  void* device = nullptr;
  nvml.call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device);
  return [nvml, device] {
    struct {
      unsigned gpu;
      unsigned memory;
    } percent{};
    nvml.call("nvmlDeviceGetUtilizationRates", device, &percent);
    return percent.gpu / 100.0;
  };
}

}  // namespace

GpuUtilisation::GpuUtilisation(const std::string& uuid, const std::string& library, double window_seconds) {
  try {
    std::function<double()> read = open_gauge(uuid, library);
    read();
    why_none_ =
        cat("the timed steps took less than the ", window_seconds, " s over which NVML averages; raise timed_steps");
    thread_ = std::thread([this, read = std::move(read), window_seconds] { sample(read, window_seconds); });
  } catch (const std::runtime_error& error) {
    why_none_ = error.what();
  }
}

void GpuUtilisation::sample(const std::function<double()>& read, double window_seconds) {
  std::unique_lock lock(mutex_);
  try {
    const std::chrono::duration<double> window(window_seconds);
    while (!wake_.wait_for(lock, samples_ == 0 ? window : window / 10, [this] { return stopping_; })) {
      sum_ += read();
      ++samples_;
    }
  } catch (const std::runtime_error& error) {
    samples_ = 0;
    why_none_ = error.what();
  }
}

GpuUtilisation::Result GpuUtilisation::finish() {
  if (thread_.joinable()) {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }
  return samples_ > 0 ? Result{sum_ / samples_, {}} : Result{std::nullopt, why_none_};
}

}  // namespace isograd
