// The NVML functions that isograd calls. A GPU's UUID chooses its answer.

#include <string_view>

namespace {

constexpr int success = 0;
constexpr int not_supported = 3;
constexpr int not_found = 6;

}  // namespace

extern "C" {

int nvmlInit_v2() { return success; }

const char* nvmlErrorString(int code) { return code == not_supported ? "Not Supported" : "Not Found"; }

int nvmlDeviceGetHandleByUUID(const char* uuid, const char** device) {
  for (const char* known : {"GPU-busy", "GPU-mig"}) {
    if (std::string_view(uuid) != known) continue;
    *device = known;
    return success;
  }
  return not_found;
}

int nvmlDeviceGetUtilizationRates(const char* device, unsigned* percent) {
  if (std::string_view(device) == "GPU-mig") return not_supported;
  percent[0] = 75;
  percent[1] = 10;
  return success;
}
}
