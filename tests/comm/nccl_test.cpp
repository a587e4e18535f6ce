#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>

#include <barrier>
#include <condition_variable>
#include <thread>

#include "harness/comm/nccl/communicator.hpp"
#include "harness/faults/faults.hpp"
#include "harness/spec/case.hpp"
#include "harness/trace/pieces.hpp"
#include "reference/training.hpp"
#include "tests/comm/contract.hpp"
#include "tests/comm/standin/standin.hpp"
#include "tests/device/standin.hpp"

namespace isograd {
namespace {

using testing::Contains;
using testing::Each;
using testing::HasSubstr;
using testing::IsEmpty;

/// How the platform differs from a strict and sound one. Breaking it shows that the stand-ins notice.
struct Quirks {
  bool buffers_sends = false;
  bool one_device = false;
  bool no_device = false;
  bool no_following = false;
  bool no_waiting = false;
};

at::Device own_device() { return {standin_device::type, at::accelerator::getDeviceIndex()}; }
at::Tensor ones(int64_t count, at::ScalarType dtype = at::kFloat) {
  return at::ones({count}, at::dtype(dtype).device(own_device()));
}

/// The real marker orders the streams. The NCCL stand-in moves the data, and only while a thread waits.
class StandInMarker : public Marker {
 public:
  StandInMarker(std::shared_ptr<Marker> real, const c10::Stream& stream, cudaStream_t handle, Quirks quirks)
      : real_(std::move(real)), handle_(handle), position_(standin::record(handle)), quirks_(quirks) {
    event_.record(stream);
  }

  void wait() override {
    standin::wait(handle_, position_);
    if (!quirks_.no_waiting) real_->wait();
  }

  bool passed() override {
    if (quirks_.no_waiting || !standin::has_passed(handle_, position_)) return false;
    event_.synchronize();
    return real_->passed();
  }

 private:
  std::shared_ptr<Marker> real_;
  cudaStream_t handle_;
  int64_t position_;
  Quirks quirks_;
  c10::Event event_{standin_device::type};
};

class StandInStream : public SideStream {
 public:
  StandInStream(const c10::Stream& stream, Quirks quirks)
      : SideStream(stream, standin::make_stream(stream)), own_(stream), quirks_(quirks) {}

  std::shared_ptr<Marker> mark() override {
    return std::make_shared<StandInMarker>(SideStream::mark(), own_, handle(), quirks_);
  }

  void follow_compute() override {
    if (!quirks_.no_following) SideStream::follow_compute();
  }

 private:
  c10::Stream own_;
  Quirks quirks_;
};

/// What each rank's watchdog last said: the number of its oldest unfinished call, or -1. The world's own sum is call 0.
std::array<std::atomic<int64_t>, 8>& oldest_calls() {
  static std::array<std::atomic<int64_t>, 8> numbers;
  return numbers;
}

using World = std::shared_ptr<GpuWorld>;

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
std::vector<std::string> on_ranks(int size, const std::function<void(const World&)>& body, Quirks quirks = {}) {
  standin::reset(size, quirks.buffers_sends);
  IdBoard board;
  std::vector<std::string> errors(size);
  const auto be_rank = [&](int rank) {
    try {
      const at::Device device(standin_device::type, static_cast<at::DeviceIndex>(quirks.one_device ? 0 : rank));
      at::accelerator::setDeviceIndex(device.index());
      const auto make_stream = [=] {
        return std::make_unique<StandInStream>(c10::impl::VirtualGuardImpl(device.type()).getNewStream(device), quirks);
      };
      int64_t calls = 0;
      const NcclPlatform platform{
          device,
          [=] { standin::set_device(quirks.no_device ? -1 : device.index()); },
          make_stream,
          [&, rank](ncclUniqueId& id, const std::vector<int>& members) { board.share(rank, id, members); },
          {[&] { return calls++; },
           [rank](std::optional<int64_t> oldest) { oldest_calls().at(rank) = oldest.value_or(-1); }}};
      const World world = make_nccl_world(rank, size, platform);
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
    EXPECT_THAT(on_ranks(size, [](const World& world) { expect_communicator_contract(*world, own_device()); }),
                Each(""));
    EXPECT_THAT(standin::violations(), IsEmpty());
  }
}

void expect_one_devices_gradients(const Json& keys) {
  SCOPED_TRACE(dump(keys));
  const Case c = resolve_case(keys);
  const reference::Model model(c.workload, Precision::Fp64);
  reference::Training alone(model);
  alone.step();
  alone.step();

  const auto train = [&](const World& world) {
    const auto engine = make_native_engine(
        {c.workload, plan_rank(c.workload, c.layout, make_schedule(c.layout), world->rank()), world, own_device()});
    engine->compute_gradients(0);
    engine->update(0);
    engine->compute_gradients(1);
    EXPECT_FALSE(engine->shards(StateKind::Gradient).empty());
    for (const Shard& shard : engine->shards(StateKind::Gradient)) {
      const at::Tensor wanted =
          trace::extract(alone.gradient(*shard.parameter), {shard.box.offset, shard.box.extent, shard.range});
      EXPECT_TRUE(shard.values.cpu().allclose(wanted, 1e-9, 1e-13))
          << shard.parameter->name << " on rank " << world->rank();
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

TEST(Nccl, CarriesExpertsAndCutSequences) {
  for (const char* layout :
       {"pp=2,fsdp=2,ep=2,cp=2", "cp=3,tp=2,recompute=on", "cp=2,attention=all-to-all,ddp=2,ep=4"}) {
    expect_one_devices_gradients({{"model", "moe-tiny"},
                                  {"layout", layout},
                                  {"precision", "fp64"},
                                  {"optimizer", "muon"},
                                  {"seq_len", 12},
                                  {"batch", 4},
                                  {"layers", 2},
                                  {"packing", true}});
  }
}

TEST(Nccl, AnAsynchronousErrorAbortsAndThenThrows) {
  std::barrier issued(2);
  const auto body = [&](const World& world) {
    const Handle work = world->receive(ones(1), 1 - world->rank());
    issued.arrive_and_wait();
    standin::break_link();
    work->wait();
  };
  EXPECT_THAT(on_ranks(2, body), Each(HasSubstr("NCCL failed asynchronously")));
  EXPECT_THAT(standin::violations(), IsEmpty());
}

void expect_violation(const std::string& rule, const std::function<void(const World&)>& body, Quirks quirks = {}) {
  EXPECT_THAT(on_ranks(2, body, quirks), Contains(testing::Ne(""))) << rule;
  EXPECT_THAT(standin::violations(), Contains(HasSubstr(rule)));
}

TEST(NcclStandIn, CatchesABrokenPlatform) {
  // The world's first sum is enough.
  const auto nothing = [](const World& /*world*/) {};
  expect_violation("share a device", nothing, {.one_device = true});
  expect_violation("no device is set", nothing, {.no_device = true});
  expect_violation("no event orders a read", nothing, {.no_following = true});
  EXPECT_THAT(on_ranks(2, nothing, {.no_waiting = true}),
              Each(testing::AnyOf(HasSubstr("no event orders a read"), HasSubstr("may still use it"))));
}

TEST(Nccl, KeepsATensorUntilItsCallIsAwaitedAndNoLonger) {
  const auto body = [](const World& world) {
    const auto live = [] { return at::accelerator::getDeviceStats(own_device().index()).requested_bytes[0].current; };
    const int64_t before = live();
    world->all_reduce(ones(100));
    const Handle second = world->all_reduce(ones(10));
    EXPECT_GE(live() - before, 40);
    second->wait();
    EXPECT_EQ(live(), before);
    // This would throw if either had been freed too early.
    ones(1);
  };
  EXPECT_THAT(on_ranks(2, body), Each(""));
}

TEST(Nccl, FreesEachCasesGroups) {
  std::barrier all(4);
  const auto body = [&](const World& world) {
    const int rank = world->rank();
    for (int round = 0; round < 3; ++round) {
      const CommunicatorPtr pair = world->subgroup("pair", {rank / 2 * 2, rank / 2 * 2 + 1});
      const at::Tensor sum = ones(1);
      pair->subgroup("inner", {0, 1})->all_reduce(sum)->wait();
      EXPECT_EQ(sum.item<float>(), 2);
      world->free_subgroups();
      all.arrive_and_wait();
      EXPECT_EQ(standin::live_communicators(), 4);
      EXPECT_THROW(pair->all_reduce(sum), std::runtime_error);
      all.arrive_and_wait();
    }
  };
  EXPECT_THAT(on_ranks(4, body), Each(""));
  EXPECT_THAT(standin::violations(), IsEmpty());
  EXPECT_EQ(standin::live_communicators(), 0);
}

TEST(Nccl, TellsWhichCallTheDeviceIsStuckInThoughTheHostHasGoneOn) {
  std::barrier seen(2);
  const auto body = [&](const World& world) {
    const int peer = 1 - world->rank();
    world->all_reduce(ones(1))->wait();
    world->send(ones(1), peer);
    world->receive(ones(1), peer);
    const Handle last = world->all_reduce(ones(1));
    const std::atomic<int64_t>& oldest = oldest_calls().at(world->rank());
    for (int look = 0; look < 1000 && oldest != 2; ++look) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    EXPECT_EQ(oldest, 2);
    seen.arrive_and_wait();
    last->wait();
  };
  expect_violation("hang", body);
}

TEST(Nccl, TwoStagesThatSendFirstHangThoughSmallSendsAreBuffered) {
  const auto swap = [](const World& world) {
    const at::Tensor received = ones(4);
    world->send(ones(4) * world->rank(), 1 - world->rank());
    world->receive(received, 1 - world->rank())->wait();
    EXPECT_EQ(received.sum().item<float>(), 4 * (1 - world->rank()));
  };
  EXPECT_THAT(on_ranks(2, swap, {.buffers_sends = true}), Each(""));
  const Case c = resolve_case({{"layout", "pp=2"}});
  const auto train = [&](const World& world) {
    const RankPlan plan = plan_rank(c.workload, c.layout, make_schedule(c.layout), world->rank());
    make_faulty_engine("send-before-receive", {c.workload, plan, world, own_device()})->compute_gradients(0);
  };
  expect_violation("hang", train, {.buffers_sends = true});
}

TEST(NcclStandIn, CatchesBrokenCalls) {
  expect_violation("collective differ", [](const World& world) { world->all_reduce(ones(1 + world->rank()))->wait(); });
  expect_violation("a send and its receive differ", [](const World& world) {
    (world->rank() == 0 ? world->send(ones(2), 1) : world->receive(ones(2, at::kDouble), 0))->wait();
  });
  expect_violation("overlap", [](const World& world) {
    const at::Tensor whole = ones(4);
    world->all_gather(whole, whole.narrow(0, 1, 2))->wait();
  });
}

TEST(NcclStandIn, CatchesHangs) {
  expect_violation("hang", [](const World& world) {
    world->send(ones(1), 1 - world->rank());
    world->receive(ones(1), 1 - world->rank())->wait();
  });
  expect_violation("hang", [](const World& world) {
    std::vector groups = {world->subgroup("a", {0, 1}), world->subgroup("b", {0, 1})};
    if (world->rank() == 1) std::swap(groups[0], groups[1]);
    groups[0]->all_reduce(ones(1));
    groups[1]->all_reduce(ones(1))->wait();
  });
}

}  // namespace
}  // namespace isograd
