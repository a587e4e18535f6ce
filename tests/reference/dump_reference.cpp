// dump-reference KEYS FILE: trains the reference for the case's steps and writes every intermediate result, for
// test_reference.py to compare with other libraries.

#include <iostream>

#include "harness/plan/case.hpp"
#include "harness/trace/safetensors.hpp"
#include "reference/optimizer.hpp"

namespace isograd::reference {
namespace {

void dump_run(const Case& c, const fs::path& path) {
  const Model model(c.workload, c.workload.precision, at::kCPU);
  Optimizer optimizer(c.workload.optimizer);
  Tensors parameters = initial_parameters(c.workload);
  for (auto& [name, tensor] : parameters) tensor = tensor.to(dtypes_of(c.workload.precision).master);
  trace::NamedTensors out;
  for (int step = 0; step < c.steps; ++step) {
    const Batch batch = Dataset(c.workload).rows(step, {0, c.workload.batch});
    const Tensors gradients = model.differentiate(parameters, step).gradients;
    out.emplace_back(cat(step, "/inputs"), batch.inputs);
    out.emplace_back(cat(step, "/targets"), batch.targets);
    out.emplace_back(cat(step, "/logits"), model.logits(parameters, batch.inputs, step));
    out.emplace_back(cat(step, "/lr"), at::scalar_tensor(c.workload.optimizer.lr_at(step), at::kDouble));
    for (const auto& [name, tensor] : parameters) out.emplace_back(cat(step, "/parameter/", name), tensor);
    for (const auto& [name, tensor] : gradients) out.emplace_back(cat(step, "/gradient/", name), tensor);
    optimizer.step(parameters, gradients, step);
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
