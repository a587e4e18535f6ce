#include "harness/workflow/placed_suite.hpp"

#include <iostream>

#include "harness/workflow/verification.hpp"

namespace isograd {
namespace {

int widest_of(const Suite& suite) { return std::ranges::max_element(suite.cases, {}, &Case::world_size)->world_size(); }

bool needs_python(const Case& c) { return c.engine->needs_python(); }

void expect(const Expectation& expectation, CaseResult& result) {
  result.expected = Json(expectation.status).get<Status>();
  result.expected_findings = expectation.findings;
  result.expected_reason = expectation.reason;
}

Expectation without_python() { return {"unsupported", {FindingCode(Code::NoPython).text()}, "The case is optional."}; }

}  // namespace

PlacedSuite::PlacedSuite(const Suite& suite, const Request& request)
    : PlacedSuite(suite, request,
                  find_machine(request, widest_of(suite), std::ranges::any_of(suite.cases, needs_python))) {}

PlacedSuite::PlacedSuite(const Suite& suite, const Request& request, Machine machine)
    : suite(suite), request(request), machine(std::move(machine)) {
  for (const Case& c : suite.cases) {
    placements.push_back(this->machine.place(request.devices, c));
    // Bad input is refused before anything runs.
    if (c.script) describe_script(*c.script, request);
  }
}

int PlacedSuite::widest() const { return widest_of(suite); }

std::string PlacedSuite::backends() const {
  std::set<std::string> backends;
  for (const Placement& placement : placements) backends.insert(placement.backend);
  return join(backends, "+");
}

void PlacedSuite::announce() const {
  if (std::ranges::all_of(suite.cases, [](const Case& c) { return c.script.has_value(); })) {
    std::cerr << printable(suite.name) << ": " << count_of(std::ssize(suite.cases), "command") << '\n';
    return;
  }
  const bool on_gpus = placements.front().device != "cpu";
  const Probe& first = machine.hosts.front().libraries;
  int64_t devices = 0;
  Strings names;
  for (const Host& host : machine.hosts) {
    devices += on_gpus ? std::ssize(host.libraries.gpus) : host.cores();
    names.push_back(printable(host.name));
  }
  const int64_t used = on_gpus ? std::min<int64_t>(devices, widest()) : devices;
  std::cerr << printable(suite.name) << ": " << count_of(std::ssize(suite.cases), "case") << " on "
            << (on_gpus ? fmt::format("{}{} x {}", used < devices ? fmt::format("{} of ", used) : "", devices,
                                      first.gpus.front().name)
                        : count_of(devices, "CPU core"))
            << (machine.launcher.is_local()
                    ? ""
                    : fmt::format(" of {}, through {}", some_of(names), printable(machine.launcher.describe())))
            << (!on_gpus && request.devices.device == "auto" ? fmt::format(", since {}", first.why_no_gpu) : "")
            << '\n';
  if (used < devices) {
    std::cerr << count_of(devices - used, "GPU") << " will sit idle, since "
              << (suite.cases.size() == 1 ? fmt::format("the layout {}", quote(suite.cases.front().layout.text()))
                                          : "the widest case")
              << " has " << count_of(used, "rank") << "; to use all, give a layout such as --layout fsdp=-1 --world "
              << devices << '\n';
  }
  if (const auto sharing = std::ranges::count(placements, true, &Placement::shares_devices); sharing > 0) {
    std::cerr << count_of(sharing, "case") << " with more ranks than GPUs will share them, over "
              << (request.devices.backend == "nccl" ? "NCCL's sockets" : "MPI instead of NCCL") << '\n';
  }
}

CaseResult PlacedSuite::describe(size_t index, const std::string& command) const {
  const Case& c = suite.cases[index];
  if (c.script) {
    CaseResult result = describe_script(*c.script, request);
    result.id = c.id;
    expect(c.optional && machine.programs.python.lacks(c.script->needs) ? without_python() : c.expect, result);
    return result;
  }
  const DeviceRequest& devices = request.devices;
  Strings words = reproduce_arguments(c);
  words.insert(words.begin(), command);
  if (devices.device != "auto") append(words, {"--device", devices.device});
  if (devices.backend != "auto") append(words, {"--backend", devices.backend});
  if (devices.share_devices) words.emplace_back("--share-devices");
  devices.launch.add_to(words);
  if (needs_python(c) && !request.python.empty()) append(words, {"--python", request.python});

  CaseResult result = describe_case(c);
  if (c.optional && needs_python(c) && machine.python_problem(c.engine->packages)) expect(without_python(), result);
  const Placement& placement = placements[index];
  result.reproduce = command_line(request.output, words);
  result.device = placement.device;
  result.backend = placement.backend;
  result.oversubscribed = placement.shares_devices || (placement.device == "cpu" && placement.shares_cores);
  return result;
}

CaseResult describe_case(const Case& c) {
  CaseResult result;
  result.id = c.id;
  result.engine = c.engine->name;
  result.model = c.workload.model.name;
  result.layout = c.layout.text();
  result.precision = c.config.at("precision").get<std::string>();
  result.world_size = c.world_size();
  expect(c.expect, result);
  result.workload = workload_hash(c);
  result.config = c.config;
  return result;
}

}  // namespace isograd
