// What a scheduler or a container leaves a job: memory, cores, GPUs and interfaces.

#include <gmock/gmock.h>

#include "harness/launch/launch.hpp"
#include "harness/support/cgroup.hpp"
#include "harness/telemetry/launchers.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

CgroupLimits limits_in(const std::map<std::string, std::string>& files) {
  const ScratchFolder root(fs::temp_directory_path());
  for (const auto& [path, text] : files) {
    fs::create_directories((root.path() / path).parent_path());
    write_atomically(root.path() / path, text);
  }
  return cgroup_limits(root.path());
}

TEST(Cgroups, ASlurmJobsLimitIsSomeLevelsAboveItsTask) {
  const std::string job = "sys/fs/cgroup/system.slice/slurmstepd.scope/job_7/";
  const CgroupLimits two = limits_in(
      {{"proc/self/cgroup", "0::/system.slice/slurmstepd.scope/job_7/step_batch/user/task_0\n"},
       {"proc/self/mountinfo", "35 24 0:30 / /sys/fs/cgroup rw,nosuid shared:9 - cgroup2 cgroup2 rw,nsdelegate\n"},
       {job + "memory.max", "8000\n"},
       {job + "cpu.max", "250000 100000\n"},
       {job + "step_batch/memory.max", "9000\n"},
       {job + "step_batch/user/task_0/memory.max", "max\n"},
       {job + "step_batch/user/task_0/cpu.max", "max 100000\n"},
       {job + "../job_8/memory.max", "1\n"}});
  EXPECT_EQ(two.memory_bytes, 8000);
  EXPECT_EQ(two.cores, 2.5);

  const CgroupLimits one = limits_in(
      {{"proc/self/cgroup", "5:cpuset:/other\n4:memory:/slurm/uid_1/job_7/step_0\n3:cpu,cpuacct:/a:b\n0::/\n"},
       {"proc/self/mountinfo",
        "40 36 0:36 / /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
        "41 36 0:37 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"},
       {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"},
       {"sys/fs/cgroup/memory/slurm/uid_1/job_7/memory.limit_in_bytes", "4096\n"},
       {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n"},
       {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
       {"sys/fs/cgroup/cpu,cpuacct/a:b/cpu.cfs_quota_us", "300000\n"},
       {"sys/fs/cgroup/cpu,cpuacct/a:b/cpu.cfs_period_us", "100000\n"}});
  EXPECT_EQ(one.memory_bytes, 4096);
  EXPECT_EQ(one.cores, 3);
}

TEST(Cgroups, AContainerSeesOnlyItsOwnPartOfTheTree) {
  const CgroupLimits limits =
      limits_in({{"proc/self/cgroup", "4:memory:/docker/abc\n"},
                 {"proc/self/mountinfo", "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"},
                 {"sys/fs/cgroup/memory/memory.limit_in_bytes", "2048\n"}});
  EXPECT_EQ(limits.memory_bytes, 2048);
  EXPECT_EQ(limits.cores, std::nullopt);
  EXPECT_EQ(limits_in({}).memory_bytes, std::nullopt);
}

Variables in_allocation(const Variables& job, const LaunchRequest& request = {}) {
  for (const auto& [name, value] : job) setenv(name.c_str(), value.c_str(), 1);
  Launcher launcher("mpiexec", "Open MPI v5");
  launcher.follow(request);
  for (const auto& [name, value] : job) unsetenv(name.c_str());
  return launcher.variables();
}

TEST(Launcher, MpiexecsOneTaskOnANodeAsksForAllItsRanksGpus) {
  Variables job = {{"SLURM_JOB_NODELIST", "n[1-3]"}, {"SLURM_TASKS_PER_NODE", "8(x2),4"}};
  EXPECT_THAT(in_allocation(job), IsEmpty());
  job["SLURM_GPUS_PER_TASK"] = "1";
  EXPECT_EQ(in_allocation(job)["SLURM_GPUS_PER_NODE"], "4");
  job["SLURM_GPUS_PER_TASK"] = "a100:2";
  EXPECT_EQ(in_allocation(job)["SLURM_GPUS_PER_NODE"], "a100:8");
  EXPECT_THAT(in_allocation(job, {"", "srun --mpi=pmix"}), IsEmpty());
}

TEST(Network, InterfacesThatLeadToNoOtherHostAreLeftOut) {
  const Addresses first = {{"eth0", {"10.0.0.1"}}, {"br-1f", {"172.18.0.1"}}, {"docker0", {"172.17.0.1"}}};
  const Addresses second = {{"eth0", {"10.0.0.2"}}, {"br-9c", {"172.18.0.1"}}, {"ib0", {"10.1.0.2"}}};
  EXPECT_THAT(dead_end_interfaces({first, second}), ElementsAre("br-1f", "br-9c", "docker0"));
  EXPECT_THAT(dead_end_interfaces({first}), IsEmpty());
  // Containers that share their host's network have every address in common.
  EXPECT_THAT(dead_end_interfaces({first, first}), IsEmpty());
}

TEST(Network, ASitesOwnChoiceOfInterfacesStands) {
  const ScratchFolder bin(fs::temp_directory_path());
  const auto avoid = [&](const char* source) {
    write_atomically(bin.path() / "ompi_info",
                     fmt::format("#!/bin/sh\necho 'mca:btl:tcp:param:btl_tcp_if_include:source:{}'\necho "
                                 "mca:btl:tcp:param:btl_tcp_if_exclude:source:default\n",
                                 source));
    fs::permissions(bin.path() / "ompi_info", fs::perms::owner_all);
    return avoid_interfaces({"docker0"}, bin.path() / "mpiexec");
  };
  EXPECT_THAT(avoid("default"), ElementsAre(Pair("OMPI_MCA_btl_tcp_if_exclude", "127.0.0.1/8,sppp,docker0")));
  EXPECT_THAT(avoid("file (/etc/openmpi/openmpi-mca-params.conf:3)"), IsEmpty());
}

}  // namespace
}  // namespace isograd
