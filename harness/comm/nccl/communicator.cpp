#include "harness/comm/nccl/communicator.hpp"

#include <condition_variable>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "harness/comm/nccl/in_flight.hpp"
#include "harness/support/error.hpp"

namespace isograd {
namespace {

void check_nccl(ncclResult_t result, const char* function) {
  if (result != ncclSuccess) fail("{} failed: {}. {}", function, ncclGetErrorString(result), ncclGetLastError(nullptr));
}

ncclDataType_t datatype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return ncclFloat64;
    case at::kFloat:
      return ncclFloat32;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kHalf:
      return ncclFloat16;
    case at::kLong:
      return ncclInt64;
    case at::kByte:
      return ncclUint8;
    default:
      fail("the NCCL backend does not carry {}", at::toString(tensor.scalar_type()));
  }
}

/// Owns a rank's NCCL communicators, and the thread that watches them.
class Watchdog {
 public:
  explicit Watchdog(NcclPlatform platform) : platform_(std::move(platform)), thread_([this] { watch(); }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

  ~Watchdog() {
    {
      const std::scoped_lock lock(sleep_mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
    // Destroying waits for the peers, which may be stuck if this rank is leaving on an error.
    for (ncclComm_t comm : comms_) std::uncaught_exceptions() > 0 ? ncclCommAbort(comm) : ncclCommDestroy(comm);
  }

  const NcclPlatform& platform() const { return platform_; }
  InFlight& in_flight() { return in_flight_; }

  ncclComm_t connect(int rank, const std::vector<int>& members) {
    platform_.set_device();
    ncclUniqueId id{};
    if (rank == 0) check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId");
    platform_.share_id(id, members);
    ncclComm_t comm = nullptr;
    check_nccl(ncclCommInitRank(&comm, static_cast<int>(members.size()), id, rank), "ncclCommInitRank");
    const std::scoped_lock lock(mutex_);
    return comms_.emplace_back(comm);
  }

  /// Destroys all but the world's. That waits for the peers, so it goes in the order in which they met to make them.
  void destroy_subgroups() {
    const std::unique_lock lock = healthy();
    in_flight_.prune();
    while (comms_.size() > 1) {
      ncclComm_t comm = comms_[1];
      comms_.erase(comms_.begin() + 1);
      check_nccl(ncclCommDestroy(comm), "ncclCommDestroy");
    }
  }

  /// While the lock is held, no communicator is aborted. Throws if they have been.
  std::unique_lock<std::mutex> healthy() {
    std::unique_lock lock(mutex_);
    if (!error_.empty()) fail("{}", error_);
    return lock;
  }

 private:
  void watch() {
    std::unique_lock sleeping(sleep_mutex_);
    while (!wake_.wait_for(sleeping, std::chrono::milliseconds(100), [this] { return stopping_; })) {
      try {
        platform_.set_device();
        platform_.tracker.report(in_flight_.oldest());
        // The rank holds the lock while it queues a call, which blocks once the device's queue is full.
        if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) abort_on_error();
      } catch (const c10::Error&) {
        // The device has failed, which the rank's own next call will report.
        return;
      }
    }
  }

  /// After an error the host may be blocked on a kernel that never ends, so only another thread can abort it.
  void abort_on_error() {
    for (ncclComm_t comm : comms_) {
      ncclResult_t state = ncclSuccess;
      if (ncclCommGetAsyncError(comm, &state) != ncclSuccess) state = ncclInternalError;
      if (state != ncclSuccess && state != ncclInProgress)
        error_ = fmt::format("NCCL failed asynchronously: {}", ncclGetErrorString(state));
    }
    if (error_.empty()) return;
    for (ncclComm_t comm : std::exchange(comms_, {})) ncclCommAbort(comm);
  }

  NcclPlatform platform_;
  InFlight in_flight_;
  std::mutex mutex_;
  std::vector<ncclComm_t> comms_;  ///< Oldest first, which is the world's.
  std::string error_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::thread thread_;
};

class NcclCommunicator : public GpuWorld {
 public:
  NcclCommunicator(std::shared_ptr<Watchdog> watchdog, int rank, std::vector<int> members)
      : watchdog_(std::move(watchdog)), rank_(rank), members_(std::move(members)) {}

  void connect() {
    comm_ = watchdog_->connect(rank_, members_);
    stream_ = watchdog_->platform().make_stream();
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }

  void progress() override {
    const std::unique_lock lock = watchdog_->healthy();
    watchdog_->in_flight().prune();
  }

  CommunicatorPtr subgroup(const std::string& name, const std::vector<int>& ranks) override {
    std::shared_ptr<NcclCommunicator>& known = subgroups_[{name, ranks}];
    if (known) return known;
    const auto place = std::ranges::find(ranks, rank_);
    if (place == ranks.end()) fail("rank {} is not a member of the group {}", rank_, name);
    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int rank) { return members_.at(rank); });
    known = std::make_shared<NcclCommunicator>(watchdog_, static_cast<int>(place - ranks.begin()), std::move(members));
    // A group of one never issues a call, and a communicator costs device memory.
    if (ranks.size() > 1) known->connect();
    return known;
  }

  void free_subgroups() override {
    watchdog_->destroy_subgroups();
    std::vector<std::shared_ptr<NcclCommunicator>> freed;
    const auto take_from = [&](NcclCommunicator& parent) {
      for (auto& [key, group] : std::exchange(parent.subgroups_, {})) {
        if (group) freed.emplace_back(std::move(group))->comm_ = nullptr;
      }
    };
    take_from(*this);
    for (size_t next = 0; next < freed.size();) take_from(*freed[next++]);
  }

  Handle issue(const Call& call) override {
    if (comm_ == nullptr) fail("{} was issued on a group that has been freed", operation_name(call.operation));
    const std::unique_lock lock = watchdog_->healthy();
    InFlight& in_flight = watchdog_->in_flight();
    in_flight.prune();
    in_flight.begin(stream_.get(), watchdog_->platform().tracker.number(), call);
    stream_->follow_compute();
    if (call.is_pairwise()) {
      enqueue_transfers(call.transfers);
    } else {
      check_nccl(enqueue_collective(call), operation_name(call.operation));
    }
    return in_flight.end(stream_.get());
  }

 private:
  ncclResult_t enqueue_collective(const Call& call) {
    const void* input = call.input.data_ptr();
    void* output = call.output.data_ptr();
    const ncclDataType_t type = datatype(call.input);
    const ncclRedOp_t op = call.reduction == Reduction::Sum ? ncclSum : ncclMax;
    // Gathers and scatters both count one rank's shard.
    const auto count = static_cast<size_t>(std::min(call.input.numel(), call.output.numel()));
    if (call.operation == Operation::AllReduce)
      return ncclAllReduce(input, output, count, type, op, comm_, stream_->handle());
    if (call.operation == Operation::AllGather)
      return ncclAllGather(input, output, count, type, comm_, stream_->handle());
    return ncclReduceScatter(input, output, count, type, op, comm_, stream_->handle());
  }

  void enqueue_transfers(const std::vector<PeerTransfer>& transfers) {
    check_nccl(ncclGroupStart(), "ncclGroupStart");
    for (const auto& [send, peer, tensor] : transfers) {
      const auto count = static_cast<size_t>(tensor.numel());
      check_nccl(send ? ncclSend(tensor.data_ptr(), count, datatype(tensor), peer, comm_, stream_->handle())
                      : ncclRecv(tensor.data_ptr(), count, datatype(tensor), peer, comm_, stream_->handle()),
                 send ? "ncclSend" : "ncclRecv");
    }
    check_nccl(ncclGroupEnd(), "ncclGroupEnd");
  }

  std::shared_ptr<Watchdog> watchdog_;
  int rank_;
  std::vector<int> members_;
  ncclComm_t comm_ = nullptr;
  std::unique_ptr<SideStream> stream_;
  std::map<std::pair<std::string, std::vector<int>>, std::shared_ptr<NcclCommunicator>> subgroups_;
};

}  // namespace

std::shared_ptr<GpuWorld> make_nccl_world(int rank, int size, NcclPlatform platform) {
  const at::TensorOptions options = at::dtype(at::kLong).device(platform.device);
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  const auto world =
      std::make_shared<NcclCommunicator>(std::make_shared<Watchdog>(std::move(platform)), rank, std::move(members));
  world->connect();
  // NCCL loads its kernels in its first call, which takes seconds that no case's timeout should count. A world of
  // one rank makes no other call, so this is also all that shows NCCL to work there.
  const at::Tensor sum = at::zeros({1}, options);
  world->issue({Operation::AllReduce, sum, at::ones({1}, options)})->wait();
  const auto counted = sum.item<int64_t>();
  world->progress();
  if (counted != size) fail("NCCL's first sum counted {} of {}", counted, count_of(size, "rank"));
  return world;
}

}  // namespace isograd
