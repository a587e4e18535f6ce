#include "harness/support/cgroup.hpp"

#include <algorithm>
#include <fstream>

#include "harness/support/text.hpp"

namespace isograd {
namespace {

using Path = std::filesystem::path;

bool lists(const std::string& list, const std::string& name) { return contains(split(list, ','), name); }

/// The group in the hierarchy that has this controller. Version 2's one hierarchy lists none.
std::optional<Path> own_group(const Path& root, const std::string& controller) {
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (controller.empty() ? controllers.empty() : lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

/// The folders of that group and of those above it, as far as they are mounted.
std::vector<Path> group_folders(const Path& root, const std::string& controller) {
  const std::optional<Path> group = own_group(root, controller);
  std::vector<Path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    // id parent device TOP POINT options [tags...] - TYPE source OPTIONS
    const Strings words = split(line, ' ');
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (controller.empty() ? type != "cgroup2" : type != "cgroup" || !lists(words.back(), controller)) continue;
    folders.push_back(root / Path(words[4]).relative_path());
    const Path below = group->lexically_relative(words[3]);
    for (const Path& part : below) {
      if (part == "." || part == "..") break;
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

template <class Number>
void tighten(std::optional<Number>& limit, Number value) {
  if (value > 0) limit = std::min(value, limit.value_or(value));
}

}  // namespace

CgroupLimits cgroup_limits(const Path& root) {
  // For no limit, version 2 says "max", which reads as 0, and version 1 says -1 or a huge number.
  CgroupLimits limits;
  const auto number_in = [](const Path& file) {
    int64_t number = 0;
    std::ifstream(file) >> number;
    return number;
  };
  const auto add_quota = [&](int64_t quota, int64_t period) {
    if (period > 0) tighten(limits.cores, static_cast<double>(quota) / static_cast<double>(period));
  };
  for (const Path& folder : group_folders(root, "")) {
    tighten(limits.memory_bytes, number_in(folder / "memory.max"));
    int64_t quota = 0;
    int64_t period = 0;
    std::ifstream(folder / "cpu.max") >> quota >> period;
    add_quota(quota, period);
  }
  for (const Path& folder : group_folders(root, "memory"))
    tighten(limits.memory_bytes, number_in(folder / "memory.limit_in_bytes"));
  for (const Path& folder : group_folders(root, "cpu"))
    add_quota(number_in(folder / "cpu.cfs_quota_us"), number_in(folder / "cpu.cfs_period_us"));
  return limits;
}

}  // namespace isograd
