#include "harness/launch/machine.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "harness/launch/build_facts.hpp"
#include "harness/launch/process.hpp"
#include "harness/plan/cost.hpp"
#include "harness/support/error.hpp"
#include "harness/support/system.hpp"
#include "harness/telemetry/sampler.hpp"

namespace isograd {
namespace {

std::string cpu_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return trim(line.substr(line.find(':') + 1));
  }
  return "unknown CPU";
}

int64_t usable_memory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (int64_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
  }
  return std::min(bytes, parse_integer(environment_variable("ISOGRAD_MEMORY_BYTES").value_or("")).value_or(bytes));
}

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

}  // namespace

Programs Programs::locate(const std::string& python) {
  const fs::path self = fs::read_symlink("/proc/self/exe");
  const fs::path bin = self.parent_path();
  return {self,
          bin / "isograd-worker",
          bin / "isograd-judge",
          bin.parent_path() / "lib",
          environment_variable("ISOGRAD_MPIEXEC").value_or(built_mpiexec),
          Python::choose(python, bin.parent_path() / "lib" / "python")};
}

std::vector<std::string> Programs::command(const fs::path& program, bool coarse_matmul) const {
  if (!coarse_matmul) return {program};
  constexpr const char* library = "libisograd-coarse-matmul.so";
  // The loader would only warn of a missing library, and the fault would then not be there.
  if (!fs::exists(libraries / library)) fail((libraries / library).string(), " is missing; build all of isograd");
  const auto prepended = [](const char* variable, const std::string& value) {
    const std::string old = environment_variable(variable).value_or("");
    return cat(variable, '=', value, old.empty() ? "" : ":", old);
  };
  // LD_PRELOAD cannot hold a path with spaces.
  return {"env", prepended("LD_LIBRARY_PATH", libraries), prepended("LD_PRELOAD", library), program};
}

Machine Machine::probe(const Programs& programs) {
  const Output answer = run_briefly({programs.worker, "--probe"});
  if (answer.status != 0)
    fail(programs.worker.string(), ' ', describe_ending(answer.status), ": ", printable(trim(answer.errors)));
  return {decode<Probe>(Json::parse(answer.text)), {}, cpu_name(), usable_cores(), usable_memory()};
}

Placement Machine::place(const DeviceRequest& request, const Case& c) const {
  const int world_size = c.world_size();
  const auto gpus = std::ssize(libraries.gpus);
  const bool wants_nccl = request.backend == "nccl";
  if (wants_nccl && request.device == "cpu")
    refuse("--backend nccl carries only CUDA tensors, but --device is cpu; use --backend mpi");
  if ((wants_nccl || request.device == "cuda") && gpus == 0) {
    refuse(wants_nccl ? "--backend nccl" : "--device cuda", " needs a GPU, but ", libraries.why_no_gpu, "; use ",
           wants_nccl ? "--backend mpi" : "--device cpu", ", or see `isograd doctor`");
  }
  const int64_t threads = parse_integer(environment_variable("OMP_NUM_THREADS").value_or("")).value_or(1);
  Placement placement{"cpu", c.is_native() ? "mpi" : "gloo", false, world_size * threads > cores};
  if (request.device == "cpu" || gpus == 0) return placement;
  placement.device = "cuda";
  placement.shares_devices = world_size > gpus;
  if (placement.shares_devices && wants_nccl) {
    refuse("--backend nccl needs a GPU for each of ", world_size, " ranks, but this machine has ", gpus,
           "; use --backend mpi, or a smaller layout");
  }
  if (placement.shares_devices && request.device == "cuda" && !request.share_devices) {
    refuse("--device cuda needs a GPU for each of ", world_size, " ranks, but this machine has ", gpus,
           "; add --share-devices, or use a smaller layout");
  }
  if (!placement.shares_devices && request.backend != "mpi") placement.backend = "nccl";
  return placement;
}

std::optional<std::string> Machine::obstacle(const Case& c, const Placement& placement, bool judged) const {
  if (!c.is_native() && python && python->problem)
    return cat("the ", c.engine, " engine needs Python with PyTorch, but ", *python->problem);
  // A rank's private memory on a tiny model, with a CPU LibTorch; a CUDA one takes more.
  const double process_bytes = c.is_native() ? 80e6 : 300e6;
  const Demand ranks = tensor_demand(c.workload, c.layout);
  const bool on_gpus = placement.device == "cuda";
  const double for_ranks = process_bytes * c.world_size() + (on_gpus ? 0 : ranks.all_ranks);
  // The judge trains the model in fp64, beside the subject's parameters and gradients.
  Workload oracle = c.workload;
  oracle.precision = Precision::Fp64;
  Layout single = parse_layout("single");
  fit_layout(single, oracle);
  const PredictedMemory rerun = predict_memory(oracle, plan_rank(oracle, single, make_schedule(single), 0));
  const double for_judge =
      judged ? static_cast<double>(rerun.peak() + rerun.parameters - (on_gpus ? rerun.transient : 0)) : 0;
  if (std::max(for_ranks, for_judge) > static_cast<double>(memory_bytes)) {
    return cat(
        for_ranks > for_judge ? cat("its ", count_of(c.world_size(), "rank"), " need") : "its one-device rerun needs",
        " about ", format_bytes(std::max(for_ranks, for_judge)), " of memory, and this machine has ",
        format_bytes(static_cast<double>(memory_bytes)));
  }
  if (!on_gpus) return std::nullopt;
  const int64_t ranks_on_one = round_up(c.world_size(), std::ssize(libraries.gpus)) / std::ssize(libraries.gpus);
  for (const ProbedGpu& gpu : libraries.gpus) {
    if (c.workload.precision == Precision::Bf16 && gpu.compute_capability < 80) return cat(gpu.name, " has no bf16");
    // The baseline holds the whole model and the whole batch on one GPU, in the master precision.
    const double baseline =
        judged ? static_cast<double>(rerun.peak()) * static_cast<double>(master_bytes(c.workload.precision)) / 8 : 0;
    const double needed = std::max(ranks.largest_rank * static_cast<double>(ranks_on_one), baseline);
    if (needed > static_cast<double>(gpu.memory_bytes)) {
      return cat("it needs about ", format_bytes(needed), " on a GPU, and ", gpu.name, " has ",
                 format_bytes(static_cast<double>(gpu.memory_bytes)));
    }
  }
  return std::nullopt;
}

std::vector<std::string> Machine::gpus_of(const Placement& placement, int world_size) const {
  std::vector<std::string> uuids = placement.device == "cpu" ? assumed_gpus() : std::vector<std::string>{};
  for (const ProbedGpu& gpu : libraries.gpus) {
    if (placement.device != "cpu") uuids.push_back(gpu.uuid);
  }
  uuids.resize(std::min<size_t>(uuids.size(), world_size));
  std::ranges::sort(uuids);
  uuids.erase(std::ranges::unique(uuids).begin(), uuids.end());
  return uuids;
}

Json Machine::describe() const {
  utsname system{};
  uname(&system);
  Json versions = libraries.versions;
  versions["isograd"] = version;
  if (python) versions.update(python->versions);
  Json devices = Json::array({{{"kind", "cpu"}, {"name", cpu}, {"cores", cores}, {"memory_bytes", memory_bytes}}});
  for (const ProbedGpu& gpu : libraries.gpus) {
    devices.push_back({{"kind", "cuda"}});
    devices.back().update(encode(gpu));
  }
  return {{"versions", versions},
          {"system", cat(system.sysname, ' ', system.release, ' ', system.machine)},
          {"hosts", Json::array({host_name()})},
          {"devices", devices},
          {"topology", {{"hosts", 1}, {"cores_per_host", cores}, {"gpus_per_host", libraries.gpus.size()}}},
          {"variables", relevant_variables()}};
}

std::map<std::string, std::string> relevant_variables() {
  std::map<std::string, std::string> variables;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    const auto starts = [&](const char* prefix) { return name.starts_with(prefix); };
    const auto holds = [&](const char* word) { return name.find(word) != std::string::npos; };
    // Reports get published, so nothing that looks like a credential goes in.
    if (std::ranges::any_of(std::array{"TOKEN", "SECRET", "PASSWORD", "KEY"}, holds)) continue;
    if (std::ranges::any_of(std::array{"NCCL_", "CUDA_", "CUBLAS_", "NVIDIA_TF32", "TORCH_", "PYTORCH_", "ATEN_",
                                       "OMP_", "MKL_", "OMPI_MCA_", "UCX_"},
                            starts)) {
      variables[name] = environment_variable(name.c_str()).value_or("");
    }
  }
  return variables;
}

}  // namespace isograd
