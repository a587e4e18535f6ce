#include <gmock/gmock.h>

#include <condition_variable>
#include <thread>

#include "harness/comm/nccl/communicator.hpp"
#include "harness/parallel/engine.hpp"
#include "harness/plan/case.hpp"
#include "harness/trace/pieces.hpp"
#include "reference/optimizer.hpp"
#include "tests/comm/contract.hpp"
#include "tests/comm/standin/standin.hpp"

namespace isograd {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;

/// Ways to break the platform, which show that the stand-in notices.
struct Sabotage {
  bool one_device = false;
  bool no_device = false;
  bool no_ordering = false;
  bool no_keeping = false;
};

class HostEvent : public Work {
 public:
  explicit HostEvent(cudaStream_t stream) : stream_(stream), event_(standin::record(stream)) {}
  void wait() override { standin::wait(stream_, event_); }

 private:
  cudaStream_t stream_;
  int64_t event_;
};

class HostStream : public SideStream {
 public:
  explicit HostStream(Sabotage sabotage) : sabotage_(sabotage) {}

  cudaStream_t handle() override { return stream_; }
  Handle mark() override { return std::make_shared<HostEvent>(stream_); }

  void follow_compute() override {
    if (!sabotage_.no_ordering) standin::follow_compute(stream_);
  }

  void keep_alive(const at::Tensor& tensor) override {
    if (!sabotage_.no_keeping) standin::keep_alive(stream_, tensor.data_ptr(), std::make_shared<at::Tensor>(tensor));
  }

 private:
  Sabotage sabotage_;
  cudaStream_t stream_ = standin::make_stream();
};

/// Hands ids between threads, as MPI does between ranks.
class IdBoard {
 public:
  void share(int rank, ncclUniqueId& id, const std::vector<int>& members) {
    std::unique_lock lock(mutex_);
    std::vector<ncclUniqueId>& posted = ids_[members];
    if (rank == members.front()) posted.push_back(id);
    changed_.notify_all();
    const size_t turn = turns_[{rank, members}]++;
    if (changed_.wait_for(lock, std::chrono::seconds(10), [&] { return posted.size() > turn; })) id = posted[turn];
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::vector<int>, std::vector<ncclUniqueId>> ids_;
  std::map<std::pair<int, std::vector<int>>, size_t> turns_;
};

/// Runs `body` as every rank, and returns what each threw.
std::vector<std::string> on_ranks(int size, const std::function<void(const CommunicatorPtr&)>& body,
                                  Sabotage sabotage = {}) {
  standin::reset(size);
  IdBoard board;
  std::vector<std::string> errors(size);
  const auto be_rank = [&](int rank) {
    try {
      const NcclPlatform platform{
          [=] { standin::set_device(sabotage.no_device ? -1 : rank * static_cast<int>(!sabotage.one_device)); },
          [=] { return std::make_unique<HostStream>(sabotage); },
          [&, rank](ncclUniqueId& id, const std::vector<int>& members) { board.share(rank, id, members); }};
      const CommunicatorPtr world = make_nccl_world(rank, size, platform);
      body(world);
      world->progress();
    } catch (const std::exception& error) {
      errors[rank] = error.what();
    }
    standin::thread_done();
  };
  std::vector<std::jthread> threads(size);
  for (int rank = 0; rank < size; ++rank) threads[rank] = std::jthread(be_rank, rank);
  threads.clear();
  return errors;
}

TEST(Nccl, KeepsTheContract) {
  for (const int size : {1, 2, 3, 4}) {
    EXPECT_THAT(on_ranks(size, [](const CommunicatorPtr& world) { expect_communicator_contract(*world); }), Each(""));
    EXPECT_THAT(standin::violations(), IsEmpty());
  }
}

void expect_one_devices_gradients(const Json& keys) {
  SCOPED_TRACE(dump(keys));
  const Case c = resolve_case(keys);
  const reference::Model model(c.workload, Precision::Fp64, at::kCPU);
  reference::Tensors parameters = reference::initial_parameters(c.workload);
  for (auto& [name, tensor] : parameters) tensor = tensor.to(at::kDouble);
  reference::Optimizer(c.workload.optimizer).step(parameters, model.differentiate(parameters, 0).gradients, 0);
  const reference::Tensors expected = model.differentiate(parameters, 1).gradients;

  const auto train = [&](const CommunicatorPtr& world) {
    const auto engine = make_native_engine(
        {c.workload, plan_rank(c.workload, c.layout, make_schedule(c.layout), world->rank()), world});
    engine->compute_gradients(0);
    engine->update(0);
    engine->compute_gradients(1);
    for (const Shard& shard : engine->shards(StateKind::Gradient)) {
      const at::Tensor wanted =
          trace::extract(expected.at(shard.parameter->name), {shard.box.offset, shard.box.extent, shard.range});
      EXPECT_TRUE(shard.values.allclose(wanted, 1e-9, 1e-13)) << shard.parameter->name << " on rank " << world->rank();
    }
  };
  EXPECT_THAT(on_ranks(c.world_size(), train), Each(""));
  EXPECT_THAT(standin::violations(), IsEmpty());
}

TEST(Nccl, CarriesTheEngineUnderEveryTechniqueAndSchedule) {
  for (const char* layout :
       {"ddp=3,tp=2", "ddp=2,zero=1", "ddp=2,zero=2,accumulate=2", "hsdp=2x2,tp=2,sp=on,recompute=on",
        "pp=2,fsdp=2,tp=2", "pp=4,ddp=2,schedule=gpipe", "pp=3,ddp=2,zero=2,schedule=zero-bubble",
        "pp=2,hsdp=2x2,schedule=interleaved,microbatches=3"}) {
    expect_one_devices_gradients(
        {{"model", "gpt2-tiny"}, {"layout", layout}, {"precision", "fp64"}, {"optimizer", "sgd"}, {"seq_len", 7}});
  }
}

TEST(Nccl, AnAsynchronousErrorAbortsAndThenThrows) {
  const auto body = [](const CommunicatorPtr& world) {
    const Handle work = world->receive(at::zeros({1}), 1 - world->rank());
    standin::break_link();
    work->wait();
  };
  EXPECT_THAT(on_ranks(2, body), Each(HasSubstr("NCCL failed asynchronously")));
  EXPECT_THAT(standin::violations(), IsEmpty());
}

void expect_violation(const std::string& rule, const std::function<void(const CommunicatorPtr&)>& body,
                      Sabotage sabotage = {}) {
  EXPECT_THAT(on_ranks(2, body, sabotage), Contains(testing::Ne(""))) << rule;
  EXPECT_THAT(standin::violations(), Contains(HasSubstr(rule)));
}

TEST(NcclStandIn, CatchesABrokenPlatform) {
  const auto reduce = [](const CommunicatorPtr& world) {
    const at::Tensor tensor = at::ones({4});
    // Rank 1 never joins, so that rank 0's call is still queued when it is examined.
    if (world->rank() == 0) world->all_reduce(tensor)->wait();
  };
  expect_violation("share a device", reduce, {.one_device = true});
  expect_violation("no device is set", reduce, {.no_device = true});
  expect_violation("not ordered after the computation", reduce, {.no_ordering = true});
  expect_violation("not kept alive", reduce, {.no_keeping = true});
}

TEST(NcclStandIn, CatchesBrokenCalls) {
  expect_violation("collective differ",
                   [](const CommunicatorPtr& world) { world->all_reduce(at::ones({1 + world->rank()}))->wait(); });
  expect_violation("a send and its receive differ", [](const CommunicatorPtr& world) {
    (world->rank() == 0 ? world->send(at::ones({2}), 1) : world->receive(at::ones({2}, at::kDouble), 0))->wait();
  });
  expect_violation("overlap", [](const CommunicatorPtr& world) {
    const at::Tensor whole = at::ones({4});
    world->all_gather(whole, whole.narrow(0, 1, 2))->wait();
  });
}

TEST(NcclStandIn, CatchesHangs) {
  expect_violation("hang", [](const CommunicatorPtr& world) {
    world->send(at::ones({1}), 1 - world->rank());
    world->receive(at::ones({1}), 1 - world->rank())->wait();
  });
  expect_violation("hang", [](const CommunicatorPtr& world) {
    std::vector groups = {world->subgroup("a", {0, 1}), world->subgroup("b", {0, 1})};
    if (world->rank() == 1) std::swap(groups[0], groups[1]);
    groups[0]->all_reduce(at::ones({1}));
    groups[1]->all_reduce(at::ones({1}))->wait();
  });
}

}  // namespace
}  // namespace isograd
