#include "harness/faults/faults.hpp"

#include <csignal>
#include <set>

#include "harness/support/error.hpp"
#include "harness/support/system.hpp"

namespace isograd {
namespace {

class EngineWrapper : public Engine {
 public:
  explicit EngineWrapper(EngineSetup setup) : inner_(make_native_engine(std::move(setup))) {}

  void compute_gradients(int step) override { inner_->compute_gradients(step); }
  void update(int step) override { inner_->update(step); }
  StepTotals totals() override { return inner_->totals(); }
  std::vector<Shard> shards(StateKind kind) override { return inner_->shards(kind); }
  Choices take_choices() override { return inner_->take_choices(); }
  Progress progress() const override { return inner_->progress(); }
  void resume(const Progress& progress) override { inner_->resume(progress); }
  StateBytes state_bytes() const override { return inner_->state_bytes(); }

 private:
  std::unique_ptr<Engine> inner_;
};

class LosesStep : public EngineWrapper {
 public:
  using EngineWrapper::EngineWrapper;

  void resume(const Progress& progress) override { EngineWrapper::resume({progress.updates - 1, progress.scaler}); }
};

/// An expert with no token has no gradient in PyTorch, and an optimizer then passes over it.
class SkipsIdleExperts : public EngineWrapper {
 public:
  using EngineWrapper::EngineWrapper;

  void update(int step) override {
    std::set<const ParameterSpec*> idle;
    for (const Shard& shard : shards(StateKind::Gradient)) {
      if (shard.parameter->expert >= 0 && !shard.values.any().item<bool>()) idle.insert(shard.parameter);
    }
    std::vector<std::pair<at::Tensor, at::Tensor>> kept;
    for (const StateKind kind : {StateKind::Parameter, StateKind::FirstMoment, StateKind::SecondMoment}) {
      for (const Shard& shard : shards(kind)) {
        if (idle.contains(shard.parameter)) kept.emplace_back(shard.values, shard.values.clone());
      }
    }
    EngineWrapper::update(step);
    for (const auto& [state, before] : kept) state.copy_(before);
    // This brings the working copies back in line.
    resume(progress());
  }
};

class FlipsBit : public EngineWrapper {
 public:
  using EngineWrapper::EngineWrapper;

  void compute_gradients(int step) override {
    EngineWrapper::compute_gradients(step);
    const std::vector<Shard> gradients = shards(StateKind::Gradient);
    if (gradients.empty()) fail("bit-flip strikes the last rank, but all its parameters are frozen");
    if (std::exchange(flipped_, true)) return;
    // The highest bit of the exponent is the second highest of the last byte.
    const at::Tensor& values = gradients.back().values;
    values.narrow(0, values.numel() / 2, 1).view(at::kByte).select(0, -1).bitwise_xor_(0x40);
  }

 private:
  bool flipped_ = false;
};

/// Burns CPU time, since where ranks share cores the judge cannot go by the clock.
class Slow : public EngineWrapper {
 public:
  using EngineWrapper::EngineWrapper;

  void compute_gradients(int step) override {
    const double start = cpu_seconds_now();
    EngineWrapper::compute_gradients(step);
    const double end = start + 5 * (cpu_seconds_now() - start) + 0.01;
    while (cpu_seconds_now() < end) {
    }
  }
};

class Leaks : public EngineWrapper {
 public:
  using EngineWrapper::EngineWrapper;

  void update(int step) override {
    EngineWrapper::update(step);
    const std::vector<Shard> parameters = shards(StateKind::Parameter);
    if (!parameters.empty()) kept_.push_back(parameters.front().values.clone());
  }

 private:
  std::vector<at::Tensor> kept_;
};

class Dies : public EngineWrapper {
 public:
  using EngineWrapper::EngineWrapper;

  void update(int /*step*/) override {
    if (std::raise(SIGKILL) != 0) fail("the rank could not kill itself");
  }
};

class Idle : public Engine {
 public:
  void compute_gradients(int /*step*/) override {}
  void update(int /*step*/) override {}
  StepTotals totals() override { return {}; }
  std::vector<Shard> shards(StateKind /*kind*/) override { return {}; }
  Choices take_choices() override { return {}; }
  Progress progress() const override { return {}; }
  void resume(const Progress& /*progress*/) override {}
  StateBytes state_bytes() const override { return {}; }
};

/// The first replica trains on the whole batch, and the others are never used.
std::unique_ptr<Engine> without_data_parallelism(EngineSetup setup) {
  const Mesh mesh(setup.plan.layout);
  if (mesh.part(setup.plan.rank, Splits::Rows) > 0) return std::make_unique<Idle>();
  const Layout alone = setup.plan.layout.of_one_replica();
  setup.world = setup.world->subgroup("first replica", mesh.group(setup.plan.rank, mesh.axes_but(Splits::Rows)).ranks);
  setup.plan = plan_rank(setup.workload, alone, make_schedule(alone), setup.world->rank());
  return make_native_engine(std::move(setup));
}

template <class Wrapper>
std::unique_ptr<Engine> on_last_rank(EngineSetup setup) {
  if (setup.plan.rank + 1 < setup.plan.layout.world_size()) return make_native_engine(std::move(setup));
  return std::make_unique<Wrapper>(std::move(setup));
}

}  // namespace

std::unique_ptr<Engine> make_faulty_engine(const std::string& fault, EngineSetup setup) {
  if (fault == "resume-loses-step") return std::make_unique<LosesStep>(std::move(setup));
  if (fault == "idle-expert-not-stepped") return std::make_unique<SkipsIdleExperts>(std::move(setup));
  if (fault == "leak") return std::make_unique<Leaks>(std::move(setup));
  if (fault == "bit-flip") return on_last_rank<FlipsBit>(std::move(setup));
  if (fault == "slow-rank") return on_last_rank<Slow>(std::move(setup));
  if (fault == "rank-dies") return on_last_rank<Dies>(std::move(setup));
  if (fault == "dp-ignored") return without_data_parallelism(std::move(setup));
  // coarse-matmul is planted before the process starts: see coarse_matmul.cpp.
  bool planted = fault == "coarse-matmul" || plant_in_plan(fault, setup) || plant_in_policies(fault, setup);
  planted = plant_in_communicator(fault, setup) || planted;
  if (!planted) fail("there is no way to plant the fault {}", quote(fault));
  return make_native_engine(std::move(setup));
}

}  // namespace isograd
