#include "harness/launch/survey.hpp"

#include "harness/launch/launch.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

constexpr double patience = 120;

fs::path nearest_existing(const fs::path& out) {
  std::error_code ignored;
  fs::path path = fs::absolute(out);
  while (!fs::is_directory(path, ignored) && path.has_relative_path()) path = path.parent_path();
  return path;
}

[[noreturn]] void give_up(const Finding& finding, const Programs& programs, const fs::path& folder) {
  if (finding.code == Code::NoSharedFolder) {
    refuse(
        "{} Ranks leave their traces in {}, so all hosts must have it at that path; give --out a folder on a shared "
        "file system",
        finding.message, quote(folder.string()));
  }
  std::string details;
  for (const std::string& line : split(finding.details, '\n'))
    details += line.empty() ? "" : "\n    | " + printable(line);
  fail("no case was run. {}: {}{}{}", finding.code.text(), finding.message, details,
       finding.code == Code::WorldSizeMismatch
           ? ""
           : fmt::format("\nEach host must be reachable with no password, and have {} and its libraries.",
                         programs.self.string()));
}

/// One answer for each rank.
std::vector<Host> ask_ranks(const Machine& machine, int ranks, const Needs& needs) {
  const Programs& programs = machine.programs;
  const fs::path folder = nearest_existing(needs.out);
  supervise_signals();
  const std::string python = needs.python ? programs.python.interpreter : "-";
  Launch launch(machine, {{programs.self, describe_host_command, python}, Json::object(), ranks, true}, folder);
  std::vector<Host> hosts;
  const auto is_done = [&] {
    while (const std::optional<Json> answer = launch.done(hosts.size())) hosts.push_back(decode<Host>(*answer));
    return std::ssize(hosts) == ranks;
  };
  if (const auto trouble = launch.follow({is_done, [] { return patience; }, 0.02})) give_up(*trouble, programs, folder);
  launch.finish();
  return hosts;
}

void require_same_software(const Host& local, const Host& host) {
  const auto require = [&](const std::string& name, const std::string& here, const std::string& there) {
    if (here == there) return;
    fail("{} has {} {}, but {} has {}; install the same on all hosts", printable(host.name), name, quote(there),
         printable(local.name), quote(here));
  };
  require("isograd", local.version, host.version);
  for (const char* name : {"libtorch", "mpi", "nccl"}) {
    const auto version = [&](const Host& of) { return Json(of.libraries.versions).value(name, "none"); };
    require(name, version(local), version(host));
  }
}

/// The launcher chose them, so each is taken to have room for as many ranks as it got.
std::vector<Host> distinct_hosts(const std::vector<Host>& ranks) {
  std::vector<Host> hosts;
  for (const Host& rank : ranks) {
    auto host = std::ranges::find(hosts, rank.name, &Host::name);
    if (host == hosts.end()) host = hosts.insert(host, rank);
    host->merge(rank);
    ++host->slots;
  }
  return hosts;
}

}  // namespace

int describe_host(const std::string& python, const LaunchFolder& launch) {
  const Programs programs = Programs::locate(python == "-" ? "" : python);
  write_json(launch.done(parse_integer(environment_variable(rank_variable).value_or("")).value_or(0)),
             encode(Machine::probe(programs, python != "-").local));
  return 0;
}

Machine survey(const Programs& programs, const Needs& needs) {
  Machine machine = Machine::probe(programs, needs.python);
  machine.launcher.follow(needs.launch);
  if (machine.launcher.is_local()) return machine;
  const std::vector<HostEntry> listed = machine.launcher.hosts();
  // With no slots, as many ranks as hosts are spread one to each.
  machine.hosts.assign(std::max<size_t>(listed.size(), 1), {});
  const int ranks = listed.empty() ? needs.widest : static_cast<int>(listed.size());
  machine.hosts = distinct_hosts(ask_ranks(machine, ranks, needs));
  if (!listed.empty() && machine.hosts.size() != listed.size()) {
    Strings names;
    for (const Host& host : machine.hosts) names.push_back(printable(host.name));
    fail(
        "one rank was asked for on each of {} hosts, but they ran on {}; name each host once, and give each a host "
        "name of its own",
        listed.size(), some_of(names));
  }
  for (size_t index = 0; index < listed.size(); ++index) {
    Host& host = machine.hosts[index];
    host.slots = listed[index].slots > 0 ? listed[index].slots : static_cast<int>(host.libraries.gpus.size());
  }
  std::vector<Addresses> addresses;
  for (const Host& host : machine.hosts) {
    require_same_software(machine.local, host);
    addresses.push_back(host.addresses);
  }
  machine.launcher.route_between(addresses);
  return machine;
}

}  // namespace isograd
