// The NVML functions that isograd calls, for GPUs that are folders under $NVML_STANDIN: 0, 1 and so on.
//
// Each file there holds one answer, and is read anew at every call, so a test or its job can change it. A file that
// is missing answers "not supported", and one that holds "denied" answers "no permission". A GPU draws `demand`
// milliwatts, or `limit` if that is less. Each limit that is set is appended to `history`.

#include <chrono>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <vector>

namespace {

namespace fs = std::filesystem;

enum Code { Success = 0, InvalidArgument = 2, NotSupported = 3, NoPermission = 4, DriverNotLoaded = 9 };

struct Gpu {
  fs::path folder;
  double millijoules = 1e9;
  std::chrono::steady_clock::time_point counted = std::chrono::steady_clock::now();

  template <class T>
  int read(const char* name, T& value) const {
    std::ifstream file(folder / name);
    if (!file) return NotSupported;
    return file >> value ? Success : NoPermission;
  }

  int read_text(const char* name, char* text, unsigned size) const {
    std::string value;
    const int code = read(name, value);
    std::strncpy(text, value.c_str(), size - 1);
    return code;
  }
};

std::vector<Gpu>& gpus() {
  static std::vector<Gpu> all;
  return all;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  const char* root = std::getenv("NVML_STANDIN");
  if (root == nullptr) return DriverNotLoaded;
  while (fs::exists(fs::path(root) / std::to_string(gpus().size())))
    gpus().push_back({fs::path(root) / std::to_string(gpus().size())});
  return Success;
}

const char* nvmlErrorString(int code) {
  if (code == NotSupported) return "Not Supported";
  return code == NoPermission ? "Insufficient Permissions" : "Another Error";
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = static_cast<unsigned>(gpus().size());
  return Success;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu** gpu) {
  *gpu = &gpus().at(index);
  return Success;
}

int nvmlDeviceGetUUID(const Gpu* gpu, char* text, unsigned size) { return gpu->read_text("uuid", text, size); }
int nvmlDeviceGetName(const Gpu* gpu, char* text, unsigned size) { return gpu->read_text("uuid", text, size); }
int nvmlDeviceGetUtilizationRates(const Gpu* gpu, unsigned* percent) { return gpu->read("utilisation", percent[0]); }
int nvmlDeviceGetMemoryInfo(const Gpu* gpu, uint64_t* bytes) { return gpu->read("memory", bytes[2]); }
int nvmlDeviceGetCurrentClocksThrottleReasons(const Gpu* gpu, uint64_t* reasons) {
  return gpu->read("throttle", *reasons);
}
int nvmlDeviceGetPowerManagementLimit(const Gpu* gpu, unsigned* limit) { return gpu->read("limit", *limit); }

int nvmlSystemGetDriverVersion(char* text, unsigned size) {
  std::strncpy(text, "580.65.06", size - 1);
  return Success;
}

// GPUs with the same `island` have NVLink between them, and those with the same `socket` share a host bridge.
int nvmlDeviceGetP2PStatus(const Gpu* from, const Gpu* to, int capability, int* status) {
  int first = 0;
  int second = 0;
  if (from->read("island", first) != Success || to->read("island", second) != Success) return NotSupported;
  *status = capability == 2 && first == second ? 0 : 5;
  return Success;
}

int nvmlDeviceGetTopologyCommonAncestor(const Gpu* from, const Gpu* to, unsigned* level) {
  int first = 0;
  int second = 0;
  if (from->read("socket", first) != Success || to->read("socket", second) != Success) return NotSupported;
  *level = first == second ? 30 : 50;
  return Success;
}

int nvmlDeviceGetPowerUsage(const Gpu* gpu, unsigned* milliwatts) {
  unsigned limit = UINT32_MAX;
  gpu->read("limit", limit);
  const int code = gpu->read("demand", *milliwatts);
  *milliwatts = std::min(*milliwatts, limit);
  return code;
}

int nvmlDeviceGetTotalEnergyConsumption(Gpu* gpu, uint64_t* millijoules) {
  unsigned milliwatts = 0;
  if (const int code = gpu->read("has_energy", milliwatts); code != Success) return code;
  nvmlDeviceGetPowerUsage(gpu, &milliwatts);
  const auto now = std::chrono::steady_clock::now();
  gpu->millijoules += milliwatts * std::chrono::duration<double>(now - gpu->counted).count();
  gpu->counted = now;
  *millijoules = static_cast<uint64_t>(gpu->millijoules);
  return Success;
}

int nvmlDeviceGetComputeRunningProcesses_v3(const Gpu* gpu, unsigned* count, uint64_t* infos) {
  std::ifstream file(gpu->folder / "processes");
  *count = 0;
  // Each entry is a process id, its memory, and two instance ids.
  for (uint64_t pid = 0; file >> pid; ++*count) {
    infos[3 * *count] = pid;
    infos[3 * *count + 1] = UINT64_MAX;
  }
  return Success;
}

int nvmlDeviceGetPowerManagementLimitConstraints(const Gpu* /*gpu*/, unsigned* least, unsigned* most) {
  *least = 100'000;
  *most = 700'000;
  return Success;
}

int nvmlDeviceSetPowerManagementLimit(const Gpu* gpu, unsigned limit) {
  unsigned allowed = 0;
  if (const int code = gpu->read("settable", allowed); code != Success) return code;
  if (limit < 100'000 || limit > 700'000) return InvalidArgument;
  std::ofstream(gpu->folder / "history", std::ios::app) << limit << '\n';
  std::ofstream(gpu->folder / "limit.new") << limit;
  fs::rename(gpu->folder / "limit.new", gpu->folder / "limit");
  return Success;
}
}
