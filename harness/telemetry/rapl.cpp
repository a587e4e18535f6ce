#include "harness/telemetry/rapl.hpp"

#include <fstream>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

int64_t read_number(const fs::path& path) {
  int64_t number = 0;
  if (!(std::ifstream(path) >> number))
    fail("RAPL's {} cannot be read; most kernels let only root", path.filename().string());
  return number;
}

}  // namespace

Rapl::Rapl(const fs::path& powercap) {
  std::error_code ignored;
  for (const fs::directory_entry& zone : fs::directory_iterator(powercap, ignored)) {
    std::string name;
    std::ifstream(zone.path() / "name") >> name;
    // AMD's are named so too. Cores and the MMIO zones repeat what a package counts.
    if (!zone.path().filename().string().starts_with("intel-rapl:") || !name.starts_with("package")) continue;
    const fs::path counter = zone.path() / "energy_uj";
    packages_.push_back({counter, read_number(zone.path() / "max_energy_range_uj"), read_number(counter)});
  }
  if (packages_.empty()) fail("this machine offers no RAPL energy counter");
}

double Rapl::joules() {
  for (Package& package : packages_) {
    const int64_t now = read_number(package.counter);
    microjoules_ += now - package.last + (now < package.last ? package.range : 0);
    package.last = now;
  }
  return static_cast<double>(microjoules_) / 1e6;
}

}  // namespace isograd
