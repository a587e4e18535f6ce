#pragma once

#include "harness/spec/case.hpp"

// How the judge cuts its work to fit a machine, and what it then takes.

namespace isograd {

struct JudgeRoom {
  int64_t host_bytes;
  int64_t device_bytes = 0;  ///< 0 if the subject ran on CPUs.
  int64_t disk_bytes = INT64_MAX;
};

struct JudgePlan {
  Chunks chunks{};
  bool oracle_on_device = false;
  int64_t kept_bytes = 0;  ///< What each of the judge's stores keeps in memory before it spills to disk.
  // The predicted peaks.
  int64_t host_bytes = 0;
  int64_t device_bytes = 0;
  int64_t disk_bytes = 0;
};

/// If nothing fits the room, this is the smallest plan.
JudgePlan plan_judge(const Case& c, const JudgeRoom& room);

/// Why a case's trace in `folder`, or its judge, would not fit the disk or this memory. `gpu` is the device's name.
std::optional<std::string> judge_obstacle(const Case& c, JudgeRoom room, const std::string& gpu,
                                          const fs::path& folder);

/// The size of a case's trace, with its checkpoint if it resumes.
int64_t trace_bytes(const Case& c);

/// Where the judge spills: ISOGRAD_SCRATCH, or else `usual`.
fs::path spill_folder(const fs::path& usual);

}  // namespace isograd
