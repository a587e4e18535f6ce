#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace isograd {

/// The tightest limits of this process's control group and of all those that hold it. A container's is at the top of
/// the tree, but Slurm's is on the job, some levels above the task.
struct CgroupLimits {
  std::optional<int64_t> memory_bytes;
  std::optional<double> cores;
};

/// `root` is where /proc and /sys are. It reads both versions of control groups.
CgroupLimits cgroup_limits(const std::filesystem::path& root = "/");

}  // namespace isograd
