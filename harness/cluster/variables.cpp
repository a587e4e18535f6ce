#include "harness/cluster/variables.hpp"

#include "harness/support/system.hpp"
#include "harness/support/text.hpp"

namespace isograd {
namespace {

bool starts_with_any(const std::string& name, std::initializer_list<const char*> starts) {
  return std::ranges::any_of(starts, [&](const char* start) { return name.starts_with(start); });
}

/// Reports get published, and a launch folder is on a shared disk. Open MPI's names end in lower case.
bool is_credential(const std::string& name) {
  const std::string folded = lower(name);
  return std::ranges::any_of(std::array{"token", "secret", "passw", "key", "credential", "jwt"},
                             [&](const char* word) { return folded.find(word) != std::string::npos; });
}

bool is_relevant(const std::string& name) {
  return starts_with_any(name, {"NCCL_", "CUDA_", "CUBLAS_", "NVIDIA_TF32", "TORCH_", "PYTORCH_", "ATEN_", "OMP_",
                                "MKL_", "OMPI_MCA_", "UCX_", "GLOO_", "FI_", "MPIR_CVAR_"});
}

}  // namespace

std::map<std::string, std::string> relevant_variables() {
  std::map<std::string, std::string> variables = all_variables();
  std::erase_if(variables, [](const auto& entry) { return is_credential(entry.first) || !is_relevant(entry.first); });
  return variables;
}

int64_t threads_of_a_rank() {
  const std::string levels = environment_variable("OMP_NUM_THREADS").value_or("");
  return std::max<int64_t>(1, parse_integer(trim(split(levels, ',').front())).value_or(1));
}

void carry_variables(LaunchSetup& setup) {
  for (const auto& [name, value] : all_variables()) {
    const bool stays = starts_with_any(name, {"CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SLURM", "PMI", "PRTE_",
                                              "OMPI_", "HYDRA_", "SSH_", "XDG_RUNTIME", "DISPLAY", "HOSTNAME", "TMP"});
    if (stays || is_credential(name)) continue;
    const bool replaces = is_relevant(name) || starts_with_any(name, {"PATH", "LD_LIBRARY_PATH", "PYTHON"});
    (replaces ? setup.variables : setup.defaults)[name] = value;
  }
}

}  // namespace isograd
