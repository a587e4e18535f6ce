#include "harness/launch/survey.hpp"

#include <deque>

#include "harness/launch/launch.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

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

/// A launch whose ranks each describe their host.
class Questioning {
 public:
  Questioning(const Machine& machine, int ranks, const Needs& needs)
      : ranks_(ranks),
        patience_(needs.patience),
        launch_(
            machine,
            {{machine.programs.self, describe_host_command, needs.python ? machine.programs.python.interpreter : "-"},
             Json::object(),
             ranks,
             true},
            nearest_existing(needs.out)) {}

  /// Side by side, since ranks on other hosts get on only while their launch is looked at.
  static void await(std::deque<Questioning>& all) {
    constexpr double pause = 0.02;
    // Only the pauses count, so that time spent on one launch's failure is not held against another.
    for (double waited = 0;; waited += pause) {
      const auto ended = std::ranges::count_if(all, [&](Questioning& one) { return one.has_ended(waited); });
      // A batch scheduler's signal ends the ranks too, which is no fault of their hosts.
      stop_if_interrupted();
      if (ended == std::ssize(all)) break;
      sleep_for(pause);
    }
    for (Questioning& one : all) {
      if (!one.trouble) one.launch_.finish();
    }
  }

  std::vector<Host> answers;       ///< One for each rank.
  std::optional<Finding> trouble;  ///< Or else why not.

 private:
  bool has_ended(double waited) {
    if (trouble || std::ssize(answers) == ranks_) return true;
    trouble = launch_.check(patience_);
    while (const std::optional<Json> answer = launch_.done(answers.size())) answers.push_back(decode<Host>(*answer));
    // At the usual patience, the launch itself says more.
    if (!trouble && patience_ < Needs{}.patience && waited > patience_)
      trouble =
          finding_of({Code::LaunchFailed}, "no answer came within the --timeout of {}.", format_seconds(patience_));
    if (std::ssize(answers) == ranks_) trouble.reset();
    return trouble || std::ssize(answers) == ranks_;
  }

  int ranks_;
  double patience_;
  Launch launch_;
};

std::vector<Host> ask_ranks(const Machine& machine, int ranks, const Needs& needs) {
  supervise_signals();
  std::deque<Questioning> launches;
  const Questioning& only = launches.emplace_back(machine, ranks, needs);
  Questioning::await(launches);
  if (only.trouble) give_up(*only.trouble, machine.programs, nearest_existing(needs.out));
  return only.answers;
}

/// This host, with the launcher that is asked for.
Machine with_launcher(const Programs& programs, const Needs& needs) {
  Machine machine = Machine::probe(programs, needs.python);
  machine.launcher.follow(needs.launch);
  std::vector<HostEntry> listed = machine.launcher.hosts();
  std::erase_if(listed, [&](const HostEntry& host) { return contains(needs.left_out, host.address); });
  machine.launcher.keep_to(listed);
  return machine;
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

std::map<std::string, Finding> find_unreachable(const Programs& programs, const Needs& needs) {
  constexpr int64_t most_parts = 32;
  Machine machine = with_launcher(programs, needs);
  std::map<std::string, Finding> unreachable;
  supervise_signals();
  for (std::vector<HostEntry> suspects = machine.launcher.hosts(); !suspects.empty();) {
    const std::vector<HostEntry> tried = std::exchange(suspects, {});
    const int64_t count = std::ssize(tried) <= most_parts * 2 ? std::ssize(tried) : most_parts;
    std::deque<Questioning> launches;
    const auto hosts_of = [&](int64_t index) {
      const Range part = Range{0, std::ssize(tried)}.part(index, count);
      return std::vector(tried.begin() + part.begin, tried.begin() + part.end);
    };
    for (int64_t index = 0; index < count; ++index) {
      machine.launcher.keep_to(hosts_of(index));
      machine.hosts.assign(machine.launcher.hosts().size(), {});
      launches.emplace_back(machine, machine.hosts.size(), needs);
    }
    Questioning::await(launches);
    for (int64_t index = 0; index < count; ++index) {
      const std::optional<Finding>& trouble = launches[index].trouble;
      if (!trouble) continue;
      const std::vector<HostEntry> hosts = hosts_of(index);
      if (hosts.size() == 1) unreachable.emplace(hosts.front().address, *trouble);
      if (hosts.size() > 1) append(suspects, hosts);
    }
    if (suspects.size() == tried.size()) break;
  }
  return unreachable;
}

Machine survey(const Programs& programs, const Needs& needs) {
  Machine machine = with_launcher(programs, needs);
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
