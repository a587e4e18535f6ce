#include "harness/spec/engines.hpp"

#include <algorithm>

namespace isograd {
namespace {

constexpr const char* processes_key = "processes";

}  // namespace

PythonPackage pytorch_package() { return {"pytorch", "PyTorch"}; }

const std::vector<EngineSpec>& engines() {
  static const std::vector<EngineSpec> table = {
      {.name = "native",
       .cpu_backend = "mpi",
       .process_bytes = 80e6,
       .options = {{"kernels", {"fused", "plain"}}},
       .follows_plan = true,
       .exact_copies = true,
       .lossy_sums = false,
       .wide_muon = true},
      {.name = "pytorch",
       .python_module = "isograd.engines.pytorch",
       .reproducer_module = "isograd.reproducer",
       .packages = {pytorch_package()},
       .cpu_backend = "gloo",
       .process_bytes = 300e6,
       .options = {{.key = "compile", .compiles = true}, {.key = "compiled_autograd", .compiles = true}}},
      {.name = "jax",
       .python_module = "isograd.engines.jax",
       .packages = {{"jax", "JAX"}, {"optax", "Optax"}},
       .cpu_backend = "gloo",
       .process_bytes = 500e6,
       .options = {{processes_key, {"one", "per-device"}}},
       .faults = {"dp-ignored"},
       .lossy_sums = false,
       .compiles = true},
  };
  return table;
}

std::vector<std::string> engine_names() {
  std::vector<std::string> names;
  for (const EngineSpec& engine : engines()) names.push_back(engine.name);
  return names;
}

std::vector<std::string> engine_keys() {
  std::vector<std::string> keys;
  for (const EngineSpec& engine : engines()) {
    for (const EngineOption& option : engine.options) keys.push_back(option.key);
  }
  return keys;
}

const EngineSpec& engine_named(std::string_view name) {
  static const EngineSpec external{external_engine};
  const auto found = std::ranges::find(engines(), name, &EngineSpec::name);
  return found == engines().end() ? external : *found;
}

bool is_one_process(const EngineSpec& engine, const Json& config) {
  const auto option = std::ranges::find(engine.options, processes_key, &EngineOption::key);
  return option != engine.options.end() && config.value(processes_key, "one") == "one";
}

bool is_compiled(const Json& config) {
  const auto is_on = [&](const EngineOption& option) {
    return option.compiles && config.value(option.key, Json()) == true;
  };
  return std::ranges::any_of(engines(),
                             [&](const EngineSpec& engine) { return std::ranges::any_of(engine.options, is_on); });
}

std::string engine_label(const std::string& name, const Json& config) {
  return (is_compiled(config) ? "compiled " : "") + name +
         (config.value(processes_key, "one") == "one" ? "" : ", per device");
}

}  // namespace isograd
