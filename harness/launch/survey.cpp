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
  if (finding.code == "no-shared-folder") {
    refuse(finding.message, " Ranks leave their traces in ", quote(folder.string()),
           ", so all hosts must have it at that path; give --out a folder on a shared file system");
  }
  std::string details;
  for (const std::string& line : split(finding.details, '\n'))
    details += line.empty() ? "" : "\n    | " + printable(line);
  fail("no case was run. ", finding.code, ": ", finding.message, details,
       finding.code == "world-size-mismatch" ? ""
                                             : cat("\nEach host must be reachable with no password, and have ",
                                                   programs.self.string(), " and its libraries."));
}

/// One answer for each rank.
std::vector<Host> ask_ranks(const Programs& programs, const Machine& machine, int ranks, const Needs& needs) {
  const fs::path folder = nearest_existing(needs.out);
  supervise_signals();
  const std::string python = needs.python ? programs.python.interpreter : "-";
  Launch launch(programs, machine, {{programs.self, describe_host_command, python}, Json::object(), ranks, true},
                folder);
  std::vector<Host> hosts;
  for (;; sleep_for(0.02)) {
    if (const std::optional<std::string> signal = interruption()) fail("interrupted by ", *signal);
    const std::optional<Finding> trouble = launch.check(patience);
    while (const std::optional<Json> answer = launch.done(hosts.size())) hosts.push_back(decode<Host>(*answer));
    if (std::ssize(hosts) == ranks) break;
    if (trouble) give_up(*trouble, programs, folder);
  }
  launch.finish();
  return hosts;
}

void require_same_software(const Host& local, const Host& host) {
  const auto require = [&](const std::string& name, const std::string& here, const std::string& there) {
    if (here == there) return;
    fail(printable(host.name), " has ", name, ' ', quote(there), ", but ", printable(local.name), " has ", quote(here),
         "; install the same on all hosts");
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
  machine.hosts = distinct_hosts(ask_ranks(programs, machine, ranks, needs));
  if (!listed.empty() && machine.hosts.size() != listed.size()) {
    std::vector<std::string> names;
    for (const Host& host : machine.hosts) names.push_back(printable(host.name));
    fail("one rank was asked for on each of ", listed.size(), " hosts, but they ran on ", some_of(names),
         "; name each host once, and give each a host name of its own");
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
