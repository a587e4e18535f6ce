#include "harness/comm/nccl/communicator.hpp"

#include <condition_variable>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "harness/support/error.hpp"

namespace isograd {
namespace {

void check_nccl(ncclResult_t result, const char* function) {
  if (result != ncclSuccess) fail(function, " failed: ", ncclGetErrorString(result), ". ", ncclGetLastError(nullptr));
}

ncclDataType_t datatype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kDouble:
      return ncclFloat64;
    case at::kFloat:
      return ncclFloat32;
    case at::kBFloat16:
      return ncclBfloat16;
    case at::kLong:
      return ncclInt64;
    case at::kByte:
      return ncclUint8;
    default:
      fail("the NCCL backend does not carry ", tensor.scalar_type());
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
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
    // Destroying waits for the peers, which may be stuck if this rank is leaving on an error.
    for (ncclComm_t comm : comms_) std::uncaught_exceptions() > 0 ? ncclCommAbort(comm) : ncclCommDestroy(comm);
  }

  const NcclPlatform& platform() const { return platform_; }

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

  /// While the lock is held, no communicator is aborted. Throws if they have been.
  std::unique_lock<std::mutex> healthy() {
    std::unique_lock lock(mutex_);
    if (!error_.empty()) fail(error_);
    return lock;
  }

 private:
  /// After an error the host may be blocked on a kernel that never ends, so only another thread can abort it.
  void watch() {
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, std::chrono::milliseconds(100), [this] { return stopping_; })) {
      for (ncclComm_t comm : comms_) {
        ncclResult_t state = ncclSuccess;
        if (ncclCommGetAsyncError(comm, &state) != ncclSuccess) state = ncclInternalError;
        if (state != ncclSuccess && state != ncclInProgress)
          error_ = cat("NCCL failed asynchronously: ", ncclGetErrorString(state));
      }
      if (error_.empty()) continue;
      platform_.set_device();
      for (ncclComm_t comm : std::exchange(comms_, {})) ncclCommAbort(comm);
    }
  }

  NcclPlatform platform_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<ncclComm_t> comms_;
  std::string error_;
  bool stopping_ = false;
  std::thread thread_;
};

class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(std::shared_ptr<Watchdog> watchdog, int rank, std::vector<int> members)
      : watchdog_(std::move(watchdog)), rank_(rank), members_(std::move(members)) {
    // A group of one never issues a call, and a communicator costs device memory.
    if (members_.size() == 1) return;
    comm_ = watchdog_->connect(rank_, members_);
    stream_ = watchdog_->platform().make_stream();
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(members_.size()); }
  void progress() override { watchdog_->healthy(); }

  CommunicatorPtr subgroup(const std::string& name, const std::vector<int>& ranks) override {
    CommunicatorPtr& known = subgroups_[{name, ranks}];
    if (known) return known;
    const auto place = std::ranges::find(ranks, rank_);
    if (place == ranks.end()) fail("rank ", rank_, " is not a member of the group ", name);
    std::vector<int> members(ranks.size());
    std::ranges::transform(ranks, members.begin(), [&](int rank) { return members_.at(rank); });
    return known = std::make_shared<NcclCommunicator>(watchdog_, static_cast<int>(place - ranks.begin()),
                                                      std::move(members));
  }

  Handle issue(const Call& call) override {
    const std::unique_lock lock = watchdog_->healthy();
    stream_->follow_compute();
    if (call.operation == Operation::Exchange) {
      enqueue_transfers(call.transfers);
      for (const PeerTransfer& transfer : call.transfers) stream_->keep_alive(transfer.tensor);
    } else {
      check_nccl(enqueue_collective(call), operation_name(call.operation));
      stream_->keep_alive(call.input);
      stream_->keep_alive(call.output);
    }
    return stream_->mark();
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
  std::map<std::pair<std::string, std::vector<int>>, CommunicatorPtr> subgroups_;
};

}  // namespace

CommunicatorPtr make_nccl_world(int rank, int size, NcclPlatform platform) {
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  return std::make_shared<NcclCommunicator>(std::make_shared<Watchdog>(std::move(platform)), rank, std::move(members));
}

}  // namespace isograd
