// dump-reference KEYS FILE: trains the reference for the case's steps and writes every intermediate result, for
// test_reference.py to compare with other libraries.

#include <iostream>

#include "harness/spec/case.hpp"
#include "harness/trace/safetensors.hpp"
#include "reference/training.hpp"

namespace isograd::reference {
namespace {

void dump_run(const Case& c, const fs::path& path) {
  const Model model(c.workload, c.workload.precision);
  Training training(model);
  trace::NamedTensors out;
  for (int step = 0; step < c.steps; ++step) {
    const Batch batch = model.data.rows(step, {0, c.workload.batch});
    out.emplace_back(fmt::format("{}/inputs", step), batch.inputs);
    out.emplace_back(fmt::format("{}/targets", step), batch.targets);
    out.emplace_back(fmt::format("{}/positions", step), batch.positions);
    out.emplace_back(fmt::format("{}/lr", step), at::scalar_tensor(c.workload.optimizer.lr_at(step), at::kDouble));
    for (const ParameterSpec& spec : model.architecture.parameters) {
      out.emplace_back(fmt::format("{}/parameter/{}", step, spec.name),
                       training.parameters()(spec, {0, elements(spec.shape)}).to(model.master()).view(spec.shape));
    }
    out.emplace_back(fmt::format("{}/losses", step), training.step().of_tokens);
    for (const ParameterSpec& spec : model.architecture.parameters)
      out.emplace_back(fmt::format("{}/gradient/{}", step, spec.name), training.gradient(spec));
  }
  trace::write_safetensors(path, out);
  std::cout << dump(c.config) << '\n';
}

}  // namespace
}  // namespace isograd::reference

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::runtime_error("usage: dump-reference KEYS FILE");
    isograd::reference::dump_run(isograd::resolve_case(isograd::Json::parse(argv[1])), argv[2]);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
