#include <gtest/gtest.h>

#include "harness/spec/case.hpp"
#include "reference/training.hpp"

namespace isograd::reference {
namespace {

/// One row, three queries and 50 words at a time, with nothing kept in memory.
Setting smallest() { return {.chunks = {1, 3, 50}, .spill = {fs::temp_directory_path(), 0}}; }

/// The whole gradient after `steps`, and the last losses.
std::pair<at::Tensor, at::Tensor> train(const Workload& workload, Precision precision, const Setting& setting,
                                        int steps) {
  const Model model(workload, precision, setting);
  Training training(model);
  Losses losses;
  for (int step = 0; step < steps; ++step) losses = training.step();
  std::vector<at::Tensor> gradients;
  for (const ParameterSpec& spec : model.architecture.parameters) {
    if (workload.trains(spec)) gradients.push_back(training.gradient(spec).flatten().to(at::kDouble));
  }
  return {at::cat(gradients), losses.of_tokens};
}

double distance(const at::Tensor& a, const at::Tensor& b) { return ((a - b).norm() / b.norm()).item<double>(); }

std::vector<Workload> workloads() {
  std::vector<Workload> all;
  for (Json keys : {Json{{"model", "llama-tiny"}, {"dropout", 0.1}}, Json{{"model", "gpt2-tiny"}, {"optimizer", "sgd"}},
                    Json{{"model", "mlp-tiny"}, {"freeze", {"embed.*", "layers.1.*"}}},
                    Json{{"model", "moe-tiny"}, {"packing", true}, {"balance", 1}, {"optimizer", "muon"}}}) {
    keys.update({{"layers", 2}, {"batch", 5}, {"seq_len", 11}});
    all.push_back(resolve_case(keys).workload);
  }
  return all;
}

TEST(Walk, TheOracleDoesNotDependOnItsChunks) {
  for (const Workload& workload : workloads()) {
    const auto [gradient, losses] = train(workload, Precision::Fp64, {}, 2);
    const auto [cut_gradient, cut_losses] = train(workload, Precision::Fp64, smallest(), 2);
    EXPECT_LT(distance(cut_gradient, gradient), 1e-10) << workload.model.name;
    EXPECT_LT(distance(cut_losses, losses), 1e-10) << workload.model.name;
  }
}

TEST(Walk, NorDoesTheSizeOfTheYardstick) {
  for (const Workload& workload : workloads()) {
    const at::Tensor oracle = train(workload, Precision::Fp64, {}, 1).first;
    for (const Precision precision : {Precision::Fp32, Precision::Bf16}) {
      const double whole = distance(train(workload, precision, {}, 1).first, oracle);
      EXPECT_NEAR(distance(train(workload, precision, smallest(), 1).first, oracle) / whole, 1, 0.25)
          << workload.model.name;
    }
  }
}

TEST(Walk, TheLibrarysSoftmaxChangesOnlyTheRounding) {
  Setting library = smallest();
  library.library_softmax = true;
  for (const Workload& workload : workloads()) {
    const double moved =
        distance(train(workload, Precision::Fp64, library, 1).first, train(workload, Precision::Fp64, {}, 1).first);
    EXPECT_GT(moved, 1e-10) << workload.model.name;
    EXPECT_LT(moved, 1e-6) << workload.model.name;
  }
}

TEST(Walk, Bf16MatricesAreThoseOfProductsAlone) {
  const Workload workload = resolve_case({{"model", "gpt2-tiny"}, {"tied", false}, {"batch", 4}}).workload;
  const Parameters exact = initial_parameters(workload);
  const Parameters rounded = [&](const ParameterSpec& spec, Range span) {
    const bool multiplies = spec.shape.size() == 2 && spec.name != "embed.weight" && spec.name != "position.weight";
    return exact(spec, span).to(multiplies ? at::kBFloat16 : at::kFloat);
  };
  const Model plain(workload, Precision::Fp64);
  const Model rounding(workload, Precision::Fp64, {.bf16_matrices = true});
  Walk expected(plain, rounded, 0);
  Walk actual(rounding, exact, 0);
  EXPECT_NE(actual.losses().mean(), Walk::losses_of(plain, exact, 0).mean());
  EXPECT_EQ(actual.losses().mean(), expected.losses().mean());
  int blocks = 0;
  for (; const std::optional<GradientBlock> block = expected.next(); ++blocks)
    EXPECT_TRUE(block->values.equal(actual.next().value_or(GradientBlock{}).values)) << block->parameter->name;
  EXPECT_GT(blocks, 0);
  EXPECT_FALSE(actual.next());
}

TEST(Walk, Bf16MessagesRoundTheBaselineAndNotTheOracle) {
  const Workload plain = resolve_case({{"precision", "bf16"}, {"batch", 4}}).workload;
  const Workload sent = resolve_case({{"precision", "bf16"}, {"batch", 4}, {"comm_precision", "bf16"}}).workload;
  const at::Tensor oracle = train(plain, Precision::Fp64, {}, 1).first;
  EXPECT_TRUE(train(sent, Precision::Fp64, {}, 1).first.equal(oracle));
  EXPECT_GT(distance(train(sent, Precision::Bf16, {}, 1).first, oracle),
            1.1 * distance(train(plain, Precision::Bf16, {}, 1).first, oracle));
}

}  // namespace
}  // namespace isograd::reference
