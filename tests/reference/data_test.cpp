#include <gtest/gtest.h>

#include <set>

#include "harness/spec/case.hpp"
#include "reference/random.hpp"
#include "reference/training.hpp"
#include "reference/weights.hpp"

namespace isograd::reference {
namespace {

TEST(Random, ABlockOfWeightsIsThatBlockOfTheWhole) {
  const Workload workload = resolve_case({{"model", "gpt2-tiny"}}).workload;
  for (const ParameterSpec& spec : Architecture(workload.model).parameters) {
    const at::Tensor whole = initial_parameters(workload)(spec, {0, elements(spec.shape)}).view(spec.shape);
    const Box box = spec.tensor_parallel_box(1, 3);
    const int dim = std::max(spec.split_dim, 0);
    const at::Tensor block = whole.narrow(dim, box.offset[dim], box.extent[dim]).flatten();
    EXPECT_TRUE(initial_values(workload, spec, box, {3, block.numel() - 2}).equal(block.slice(0, 3, -2))) << spec.name;
    EXPECT_GT(whole.std().item<double>(), spec.init_std / 2) << spec.name;
  }
}

TEST(Random, ABlockOfAMaskIsThatBlockOfTheWhole) {
  const at::Tensor whole = dropout_mask(5, 0.25, {"site", 2, {0, 200}, {0, 100}, 100});
  EXPECT_NEAR(whole.to(at::kDouble).mean().item<double>(), 0.75, 0.01);
  EXPECT_TRUE(dropout_mask(5, 0.25, {"site", 2, {7, 31}, {50, 90}, 100}).equal(whole.slice(0, 7, 31).slice(1, 50, 90)));
  EXPECT_FALSE(dropout_mask(5, 0.25, {"site", 3, {0, 200}, {0, 100}, 100}).equal(whole));
}

TEST(Data, AnyRowsAreThoseOfTheWholeBatchAndCountUnequalTokens) {
  const Dataset data(resolve_case(Json::object()).workload);
  const Batch whole = data.rows(1, {0, 16});
  EXPECT_TRUE(data.rows(1, {5, 9}).targets.equal(whole.targets.slice(0, 5, 9)));
  EXPECT_FALSE(data.rows(2, {0, 16}).inputs.equal(whole.inputs));
  std::set<int64_t> counts;
  for (int64_t row = 0; row < 16; ++row) {
    const int64_t count = data.loss_tokens(1, {row, row + 1});
    counts.insert(count);
    EXPECT_EQ(whole.targets[row].ne(ignored_target).sum().item<int64_t>(), count);
    EXPECT_TRUE(whole.targets[row].slice(0, 0, count - 1).equal(whole.inputs[row].slice(0, 1, count)));
  }
  EXPECT_GT(counts.size(), 4);
}

TEST(Data, TextRowsAreWindowsOfTheFilesBytes) {
  const fs::path path = fs::path(testing::TempDir()) / fmt::format("isograd-text-{}", getpid());
  const std::string text = "Any file will do: \xff\xfe, even with bytes that are no text.";
  write_atomically(path, text);
  const Batch batch = Dataset(resolve_case({{"data", path.string()}, {"seq_len", 8}}).workload).rows(0, {0, 16});
  fs::remove(path);
  for (const at::Tensor& row : batch.inputs.to(at::kByte).unbind()) {
    EXPECT_NE(text.find(std::string(static_cast<const char*>(row.data_ptr()), 8)), std::string::npos);
  }
}

TEST(Data, SyntheticTokensCanBeLearnedAndDefaultClippingBites) {
  for (const char* name : {"llama-tiny", "gpt2-tiny", "mlp-tiny"}) {
    const Workload workload = resolve_case({{"model", name}}).workload;
    const Model model(workload, Precision::Fp32);
    Training training(model);
    for (int step = 0; step < 40; ++step) {
      training.step();
      EXPECT_GT(training.norm(), workload.optimizer.clip_norm) << name;
    }
    // On a batch that it has never seen, where guessing gives log(vocab).
    EXPECT_LT(Walk::losses_of(model, training.parameters(), 1000).mean(), std::log(workload.model.vocab) - 1) << name;
  }
}

}  // namespace
}  // namespace isograd::reference
