#include "harness/cluster/machine.hpp"

#include <cmath>

#include "harness/cluster/build_facts.hpp"
#include "harness/cluster/variables.hpp"
#include "harness/plan/cost.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

struct Demand {
  double all_ranks = 0;
  double largest_rank = 0;
};

Demand tensor_demand(const Workload& workload, const Layout& layout) {
  Demand demand;
  for (const RankClass& ranks : plan_classes(workload, layout, make_schedule(layout))) {
    const auto peak = static_cast<double>(predict_memory(workload, ranks.plan).peak());
    demand.all_ranks += peak * static_cast<double>(ranks.ranks.size());
    demand.largest_rank = std::max(demand.largest_rank, peak);
  }
  return demand;
}

std::optional<std::string> gpu_obstacle(const Host& host, Precision precision, double bytes_on_each) {
  for (const ProbedGpu& gpu : host.libraries.gpus) {
    if (works_in_bf16(precision) && gpu.compute_capability > 0 && gpu.compute_capability < 80)
      return fmt::format("{} has no bf16", gpu.name);
    if (bytes_on_each > static_cast<double>(gpu.memory_bytes)) {
      return fmt::format("it needs about {} on a GPU, and {} has {}", format_bytes(bytes_on_each), gpu.name,
                         format_bytes(static_cast<double>(gpu.memory_bytes)));
    }
  }
  return std::nullopt;
}

void require_gpus(const Machine& machine, const char* demand, const char* way_out) {
  for (const Host& host : machine.hosts) {
    if (!host.libraries.gpus.empty()) continue;
    refuse("{}, but {}{}; use {}, or see `isograd doctor`", demand,
           machine.launcher.is_local() ? "" : fmt::format("on {} ", printable(host.name)), host.libraries.why_no_gpu,
           way_out);
  }
}

std::string name_of(const Host& host, const Machine& machine) {
  return machine.launcher.is_local() ? "this machine" : printable(host.name);
}

}  // namespace

Programs Programs::locate(const std::string& python) {
  const fs::path self = fs::read_symlink("/proc/self/exe");
  const fs::path bin = self.parent_path();
  return {self,
          bin / "isograd-worker",
          bin / "isograd-judge",
          library_folder(),
          environment_variable("ISOGRAD_MPIEXEC").value_or(fs::exists(built_mpiexec) ? built_mpiexec : "mpiexec"),
          Python::choose(python, library_folder() / "python")};
}

Strings Programs::command(const fs::path& program, bool coarse_matmul) const {
  if (!coarse_matmul) return {program};
  constexpr const char* library = "libisograd-coarse-matmul.so";
  // The loader would only warn of a missing library, and the fault would then not be there.
  if (!fs::exists(libraries / library)) fail("{} is missing; build all of isograd", (libraries / library).string());
  const auto prepended = [](const char* variable, const std::string& value) {
    const std::string old = environment_variable(variable).value_or("");
    return fmt::format("{}={}{}{}", variable, value, old.empty() ? "" : ":", old);
  };
  // LD_PRELOAD cannot hold a path with spaces.
  return {"env", prepended("LD_LIBRARY_PATH", libraries), prepended("LD_PRELOAD", library), program};
}

Machine Machine::probe(const Programs& programs, bool needs_python) {
  Host local = Host::here(programs.worker);
  if (needs_python) local.python = programs.python.probe();
  return {programs, local, {local}, Launcher(programs.mpiexec, local.libraries.versions.at("mpi"))};
}

std::vector<int> Machine::spread(int world_size) const {
  std::vector<int> slots;
  for (const Host& host : hosts) slots.push_back(host.slots);
  return spread_ranks(slots, world_size);
}

bool Machine::shares_cores(int world_size) const {
  const int64_t threads = threads_of_a_rank();
  const std::vector<int> counts = spread(world_size);
  std::map<std::map<std::string, int>, int64_t> taken;
  for (size_t index = 0; index < hosts.size(); ++index) {
    taken[hosts[index].core_sets] += counts[index] * threads;
    if (taken[hosts[index].core_sets] > hosts[index].cores()) return true;
  }
  return false;
}

Placement Machine::place(const DeviceRequest& request, const Case& c) const {
  const bool wants_nccl = request.backend == "nccl";
  if (wants_nccl && request.device == "cpu")
    refuse("--backend nccl carries only CUDA tensors, but --device is cpu; use --backend mpi");
  // One process moves tensors between its CPU devices with no library.
  Placement placement{"cpu", is_one_process(*c.engine, c.config) ? "other" : c.engine->cpu_backend, false,
                      shares_cores(c.world_size())};
  const bool any_gpu = std::ranges::any_of(hosts, [](const Host& host) { return !host.libraries.gpus.empty(); });
  const bool insists = wants_nccl || request.device == "cuda";
  if (request.device == "cpu" || (!any_gpu && !insists)) return placement;
  const char* demand = wants_nccl ? "--backend nccl needs a GPU" : "--device cuda needs a GPU";
  require_gpus(*this, insists ? demand : "other hosts have GPUs", wants_nccl ? "--backend mpi" : "--device cpu");
  require_local_gpu();
  placement.device = hosts.front().libraries.accelerator;
  if (insists && placement.device != "cuda")
    refuse("{} of NVIDIA's, but LibTorch's devices are {}; leave that option out", demand, placement.device);
  const std::vector<int> counts = spread(c.world_size());
  for (size_t index = 0; index < hosts.size(); ++index) {
    const auto gpus = std::ssize(hosts[index].libraries.gpus);
    if (counts[index] <= gpus) continue;
    placement.shares_devices = true;
    if (insists && !request.share_devices)
      refuse("{} for each of {} ranks, but {} has {}; add --share-devices, or use a smaller layout", demand,
             counts[index], name_of(hosts[index], *this), gpus);
  }
  if (wants_nccl || (placement.device == "cuda" && !placement.shares_devices && request.backend != "mpi"))
    placement.backend = "nccl";
  return placement;
}

void Machine::require_local_gpu() const {
  if (!local.libraries.gpus.empty()) return;
  refuse(
      "the ranks have GPUs, but the one-device baseline runs on {}, where {}; start isograd on one of the hosts, as "
      "sbatch does",
      printable(local.name), local.libraries.why_no_gpu);
}

std::optional<std::string> Machine::python_problem(const std::vector<PythonPackage>& needed) const {
  for (const Host& host : hosts) {
    if (const auto problem = host.python ? programs.python.problem(*host.python, needed) : std::nullopt)
      return fmt::format("{}{}", launcher.is_local() ? "" : fmt::format("on {} ", printable(host.name)), *problem);
  }
  return std::nullopt;
}

std::optional<std::string> Machine::obstacle(const Case& c, const Placement& placement) const {
  const Demand ranks = tensor_demand(c.workload, c.layout);
  const bool on_gpus = placement.device != "cpu";
  const std::vector<int> counts = spread(c.world_size());
  if (c.processes() == 1 && counts.front() < c.world_size())
    return "one process cannot drive the devices of several hosts; add --set processes=per-device";
  for (size_t index = 0; index < hosts.size() && counts[index] > 0; ++index) {
    const Host& host = hosts[index];
    const double needed = c.engine->process_bytes * std::min(counts[index], c.processes()) +
                          (on_gpus ? 0 : std::min(ranks.all_ranks, ranks.largest_rank * counts[index]));
    if (needed > static_cast<double>(host.memory_bytes)) {
      return fmt::format("its {} need about {} of memory, and {} has {}", count_of(counts[index], "rank"),
                         format_bytes(needed), name_of(host, *this),
                         format_bytes(static_cast<double>(host.memory_bytes)));
    }
    if (!on_gpus) continue;
    const double on_each = std::ceil(counts[index] / static_cast<double>(host.libraries.gpus.size()));
    if (auto lack = gpu_obstacle(host, c.workload.precision, ranks.largest_rank * on_each)) return lack;
  }
  return std::nullopt;
}

Strings Machine::gpus_of(const Placement& placement, int world_size) const {
  Strings uuids = placement.device == "cpu" ? assumed_gpus() : Strings{};
  for (const ProbedGpu& gpu : local.libraries.gpus) {
    if (placement.device != "cpu") uuids.push_back(gpu.uuid);
  }
  uuids.resize(std::min<size_t>(uuids.size(), world_size));
  std::ranges::sort(uuids);
  uuids.erase(std::ranges::unique(uuids).begin(), uuids.end());
  return uuids;
}

Json Machine::describe() const {
  const Host& first = hosts.front();
  Json versions = first.libraries.versions;
  versions["isograd"] = version;
  if (first.python) versions.update(first.python->versions);
  Json names = Json::array();
  Json devices = Json::array();
  Json links = Json::object();
  for (const Host& host : hosts) {
    names.push_back(host.name);
    devices.push_back({{"kind", "cpu"},
                       {"host", host.name},
                       {"name", host.cpu},
                       {"cores", host.cores()},
                       {"memory_bytes", host.memory_bytes}});
    for (const ProbedGpu& gpu : host.libraries.gpus) {
      devices.push_back({{"kind", host.libraries.accelerator}, {"host", host.name}});
      devices.back().update(encode(gpu));
    }
    if (!host.gpu_uuids.empty())
      links[host.name] = {{"gpus", host.gpu_uuids}, {"links", host.gpu_links.empty() ? Json() : Json(host.gpu_links)}};
  }
  return {{"versions", versions},
          {"system", first.system},
          {"hosts", names},
          {"launcher", launcher.describe()},
          {"devices", devices},
          {"topology",
           {{"hosts", hosts.size()},
            {"cores_per_host", first.cores()},
            {"gpus_per_host", first.libraries.gpus.size()},
            {"gpu_links", links}}},
          {"variables", relevant_variables()}};
}

}  // namespace isograd
