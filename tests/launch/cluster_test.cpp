#include <fstream>

#include "harness/launch/launch.hpp"
#include "harness/telemetry/launchers.hpp"
#include "tests/support/refusal.hpp"

namespace isograd {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Hosts, ListsRangesAndFilesGiveTheSameHosts) {
  const std::vector<HostEntry> expected = {{"gpu09", 2}, {"gpu10", 2}, {"big", 0}};
  EXPECT_EQ(parse_hosts("gpu09:2, gpu10:2,big,"), expected);
  EXPECT_EQ(parse_hosts("gpu[09-10]:2,big"), expected);
  const ScratchFolder folder(fs::temp_directory_path());
  write_atomically(folder.path() / "hosts",
                   "\xef\xbb\xbf# rack 1\r\ngpu09 slots=2 max_slots=4\r\ngpu10\r\ngpu10\r\n\r\nbig # new\r\n");
  EXPECT_EQ(parse_hosts(folder.path() / "hosts"), expected);
  EXPECT_THAT(parse_hosts("r[1-2]n[1,3]"),
              ElementsAre(HostEntry{"r1n1"}, HostEntry{"r1n3"}, HostEntry{"r2n1"}, HostEntry{"r2n3"}));
}

TEST(Hosts, WhatIsNoHostIsRefused) {
  for (const char* given :
       {"-oProxyCommand=x", "a;b", "a:0", "a:x", "n[3-1]", "n[1", "no/such/file", " , ", "n[1-99999999999]"})
    EXPECT_THAT(refusal([&] { parse_hosts(given); }), HasSubstr(fmt::format(R"(hosts "{}": )", given)));
}

TEST(Hosts, AFileMayBeAsPeopleTypeIt) {
  const ScratchFolder folder(fs::temp_directory_path());
  const auto read = [&](const std::string& text) {
    write_atomically(folder.path() / "hosts", text);
    return parse_hosts(folder.path() / "hosts");
  };
  for (const char* text : {"a1 slots = 4\na2 Slots =4", "a1 4\na2\t4", "a1: 4\na2 : 4", "a[1-2] slots=4", "a1,4\na2,4",
                           "a1 slots=4 max_slots = 8\na2 cpu=4", "a1 slots: 4\na2:4 ifhn=eth0"})
    EXPECT_THAT(read(text), ElementsAre(HostEntry{"a1", 4}, HostEntry{"a2", 4})) << text;
  for (const char* text : {"a slots 4", "a 4 all.q@a UNDEFINED", "a:2 slots=4", "a\n4", "host slots\na 4"})
    EXPECT_THAT(refusal([&] { read(text); }), HasSubstr("line ")) << text;
  for (const char* given : {"missing.txt", "hostfile", "my_hosts", "nodes.list"})
    EXPECT_THAT(refusal([&] { parse_hosts(given); }), HasSubstr("no such file")) << given;
  EXPECT_THAT(parse_hosts("node1.example.org"), ElementsAre(HostEntry{"node1.example.org"}));
}

TEST(Hosts, SlotsAreFilledInOrderAndTheRestIsSpread) {
  EXPECT_THAT(spread_ranks({8, 8}, 4), ElementsAre(4, 0));
  EXPECT_THAT(spread_ranks({8, 8}, 12), ElementsAre(8, 4));
  EXPECT_THAT(spread_ranks({0, 0, 0}, 4), ElementsAre(2, 1, 1));
  EXPECT_THAT(spread_ranks({1, 2}, 7), ElementsAre(3, 4));
}

std::string command(const LaunchRequest& request, const char* mpi, const std::vector<int>& counts) {
  Launcher launcher("mpiexec", mpi);
  launcher.follow(request);
  return join(launcher.command(3, counts), "|");
}

TEST(Launcher, EachKindGetsItsOwnFlags) {
  EXPECT_THAT(command({"a,b,c", ""}, "Open MPI v5", {2, 1, 0}), testing::EndsWith("|--host|a:2,b:1"));
  EXPECT_EQ(command({"a,b", ""}, "MPICH Version: 4", {2, 1}), "mpiexec|-n|3|-hosts|a:2,b:1");
  EXPECT_EQ(command({"", "srun --comment 'a b'"}, "", {}), "srun|--comment|a b|-n|3");
  EXPECT_EQ(command({"a,b", "go --ntasks={n} -w {nodes} -H {hosts}"}, "", {2, 1}), "go|--ntasks=3|-w|a,b|-H|a:2,b:1");
  EXPECT_THAT(refusal([] { command({"a", "srun"}, "", {}); }), HasSubstr("no place for them"));
}

TEST(Launcher, TheInnermostSpeaksAndTwoAreNeverMixed) {
  Variables variables = {{"SLURM_PROCID", "0"}, {"SLURM_LOCALID", "0"}};
  EXPECT_FALSE(launched_as(variables, false));
  variables.insert({{"SLURM_STEP_NUM_TASKS", "2"}, {"PMI_RANK", "5"}, {"PMI_SIZE", "8"}, {"RANK", "1"}});
  const Launched inner = launched_as(variables, false).value_or(Launched{});
  EXPECT_EQ(std::tuple(inner.rank, inner.world_size, inner.local_rank),
            std::tuple(5, std::optional(8), std::optional<int>()));
  EXPECT_EQ(launched_as(variables, true).value_or(Launched{}).rank, 1);
}

TEST(Transports, AreReadFromWholeLinesOfNcclsLog) {
  const ScratchFolder folder(fs::temp_directory_path());
  const fs::path log = folder.path() / "nccl.log";
  std::ofstream(log) << "a:1:2 [0] NCCL INFO NET/Socket : Using [0]eth0\n"
                        "a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
                        "a:1:2 [0] NCCL INFO Channel 00 : 0[0] -> 1[1] via SHM/direct/direct\n"
                        "a:1:2 [0] NCCL INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/0(1)/GDRDMA\n"
                        "sent via NET/Socket/0, says a script\n"
                        "a:1:2 [0] NCCL INFO Channel 01/0 : 8[0] -> 0[0] [receive] via NET/Soc";
  TransportReader reader;
  reader.read(log);
  EXPECT_THAT(reader.found(), ElementsAre("NET/IB/GDRDMA", "P2P/CUMEM", "SHM"));
  EXPECT_FALSE(find_sockets(reader.found()));
  std::ofstream(log, std::ios::app) << "ket/0\n";
  reader.read(log);
  EXPECT_EQ(find_sockets(reader.found()).value_or(Finding{}).code, Code::SocketTransport);
}

Machine two_hosts(int gpus_each) {
  Machine machine{{}, {}, {}, Launcher("mpiexec", "Open MPI")};
  machine.launcher.follow({"a,b", ""});
  for (const char* name : {"a", "b"}) {
    Host& host = machine.hosts.emplace_back();
    host.name = name;
    host.core_sets[name] = 4;
    host.memory_bytes = int64_t{1} << 36U;
    host.slots = gpus_each;
    host.libraries.gpus.assign(gpus_each, {"H100", "GPU-0", int64_t{1} << 36U, 90});
  }
  machine.local = machine.hosts.front();
  return machine;
}

TEST(Machine, PlacesByEachHostsOwnDevices) {
  const auto of = [](int ranks) { return resolve_case({{"layout", fmt::format("ddp={}", ranks)}}); };
  Machine machine = two_hosts(2);
  EXPECT_EQ(machine.place({}, of(4)).backend, "nccl");
  EXPECT_TRUE(machine.place({}, of(5)).shares_devices);
  EXPECT_THAT(refusal([&] { machine.place({"cuda"}, of(5)); }), HasSubstr("each of 3 ranks, but a has 2"));
  EXPECT_FALSE(machine.shares_cores(8));
  machine.hosts[1].core_sets = machine.hosts[0].core_sets;
  EXPECT_TRUE(machine.shares_cores(8));
  machine.local.libraries.gpus.clear();
  EXPECT_THAT(refusal([&] { machine.place({}, of(2)); }), HasSubstr("start isograd on one of the hosts"));
  machine.hosts[1].libraries.gpus.clear();
  EXPECT_THAT(refusal([&] { machine.place({}, of(2)); }), HasSubstr("other hosts have GPUs, but on b"));
}

}  // namespace
}  // namespace isograd
